"""The quantities and claims of the paper, in one TOML file per study.

The claims are paraphrased. Their bounds follow from the paper's wording, as
docs/reference/replicate.md lists, and must not be adjusted to fit a result.
"""

import tomllib
from functools import cache
from importlib.resources import files

from yeasayer.commands.replicate.result import Claim, Quantity
from yeasayer.core.options import STUDIES, Study


@cache
def _load_study(study: Study) -> tuple[dict[str, Quantity], list[Claim]]:
    content = tomllib.loads((files(__name__) / f"{study}.toml").read_text(encoding="utf-8"))
    return (
        {name: Quantity(**fields) for name, fields in content["quantities"].items()},
        [
            Claim(id=claim_id, study=study, **fields)
            for claim_id, fields in content["claims"].items()
        ],
    )


def get_quantities(study: Study) -> dict[str, Quantity]:
    return _load_study(study)[0]


def get_claims() -> list[Claim]:
    return [claim for study in STUDIES for claim in _load_study(study)[1]]
