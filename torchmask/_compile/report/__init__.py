"""What became of the user's code, and the words for it. Every stage may use it."""

from torchmask._compile.report.summary import Report  # noqa: F401  (pickles name it here)
