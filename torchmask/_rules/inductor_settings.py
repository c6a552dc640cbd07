"""Keeps inductor's caches apart by version of torchmask, and our asserts in its code."""

from torchmask._compat.graphs import inductor
from torchmask._compat.runtime.dispatch import is_our_check
from torchmask._library import source_digest

inductor.add_to_cache_keys(source_digest)
inductor.keep_asserts(is_our_check)
inductor.keep_asserts_out_of_openmp(is_our_check)
