"""Runs the probes, and prints the features that have a failed one, as JSON."""

import gc
import json
import warnings

from torchmask._compat import vetting
from torchmask._compat.faults import FallbackWarning, summary_of
from torchmask._compat.features import Feature, is_on, turn_off
from torchmask._compat.probes import PROBES


def failures() -> dict[str, str]:
    found = {each.name: "its hook does not attach" for each in Feature if not is_on(each)}
    for probe, feature in PROBES.items():
        if is_on(feature):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("error", FallbackWarning)
                    probe()
            except Exception as error:
                found[feature.name] = f"{probe.__name__}: {summary_of(error)}"
                turn_off([feature])
    return found | {
        x.name: "it rests on another" for x in Feature if not (is_on(x) or x.name in found)
    }


if __name__ == "__main__":
    gc.disable()  # collecting would take a fifth of the time
    vetting.is_pending = False
    print(json.dumps(failures()))
