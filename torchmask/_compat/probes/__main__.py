"""Runs the probes, and prints as JSON why each feature that they turn off is off."""

import json
import warnings

from torchmask._compat import vetting
from torchmask._compat.faults import summary_of
from torchmask._compat.features import Feature, is_on, turn_off
from torchmask._compat.probes import PROBES


def failures() -> dict[str, str]:
    causes = {}
    for probe, feature in PROBES.items():
        if is_on(feature):
            try:
                probe()
            except Exception as error:
                causes[feature] = f"{probe.__name__}: {summary_of(error)}"
                turn_off([feature])
    otherwise = "its hook does not attach, or it needs another that is off"
    return {each.name: causes.get(each, otherwise) for each in Feature if not is_on(each)}


if __name__ == "__main__":
    warnings.filterwarnings("error", "torchmask failed")  # a fallback would pass for agreement
    vetting.is_pending = False
    print(json.dumps(failures()), flush=True)
