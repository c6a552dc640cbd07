"""Finds the cause of an error that has ended a trace, and the sites to refuse for it."""

from traceback import FrameSummary

from torchmask._compat.dynamo import errors
from torchmask._compat.dynamo.frames import Frame, Site
from torchmask._compat.graphs import symbols
from torchmask._compile.capture.steering import Steering
from torchmask._compile.ir.tags import site_of
from torchmask._compile.report import causes
from torchmask._compile.report.findings import Entry, Failure, Refusal, entry_at


def known_cause(
    steering: Steering, frame: Frame, error: BaseException, stack: list[FrameSummary]
) -> Entry | None:
    fallback = next(iter(steering.selections), None) or frame.current_stack()
    merged = steering.branches.paths.merged.values() if steering.branches else ()
    fallback = fallback or steering.first_selection or next((x.stack for x in merged), [])
    if isinstance(error, Refusal):
        return entry_at(error.place or fallback, error.reason, error.advice)
    if steering.captures_scalars and errors.is_need_for_a_constant(error):
        return causes.of_a_number_that_python_needs(stack or fallback)
    if _is_about_a_count(steering, frame, error):
        return causes.of_a_missing_count(stack or fallback)
    if steering.is_finished and errors.is_write_to_a_saved_tensor(error):
        return causes.of_a_write(fallback)
    return None


def has_failed_on_a_selection(steering: Steering) -> bool:
    shapes = [getattr(each, "shape", ()) for each in steering.last_operands]
    return steering.has_last_node_failed and bool(symbols.counts_in(shapes))


def _is_about_a_count(steering: Steering, frame: Frame, error: BaseException) -> bool:
    if symbols.is_lost_count(error):
        return True
    if steering.is_finished:
        return symbols.is_about_a_count(error, frame.shape_env)
    if steering.captures_scalars and errors.kind_of_break(str(error)) in ("branch", "number"):
        # An operator has asked for a count, and Python has not.
        return has_failed_on_a_selection(steering)
    has_counts = bool(symbols.counts_in(steering.last_operands))
    return has_counts and errors.is_error_of_an_operator(error)


def cause_among_branches(
    steering: Steering, error: BaseException, stack: list[FrameSummary]
) -> Entry | None:
    """Eager code may never take the side that is to blame, so the error is not the user's."""
    if steering.branches is None or not steering.branches.sites:
        return None
    paths = steering.branches.paths
    branch = next(iter([*reversed(paths.open), *paths.merged.values()]), None)
    return causes.of_a_crash(error, stack or branch.stack) if branch else None


def sites_to_refuse(steering: Steering, frame: Frame, failures: list[Failure]) -> dict[Site, Entry]:
    """Those that the failures name; or else the unfinished branches, all sites, or the frame."""
    sites = steering.sites
    named = {
        site: entry
        for entry, nodes in reversed(failures)
        for kind in ("selection", "branch")
        for site in sites.intersection(site_of(each, kind) for each in nodes)
    }
    unfinished = steering.branches.unfinished_sites() if steering.branches else None
    return named or dict.fromkeys(unfinished or sites or [frame.site], failures[0].entry)
