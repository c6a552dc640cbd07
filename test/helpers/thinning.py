"""`make test` leaves out repetition. With TORCHMASK_TEST_IN_FULL=1, as in `make sweep`, it runs."""

import os

IN_FULL = os.environ.get("TORCHMASK_TEST_IN_FULL") == "1"
