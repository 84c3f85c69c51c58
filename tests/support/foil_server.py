"""A mock server that generates and checks foils for the test corpus, one for each outcome."""

import math
import re

from support.mock_server import MockServer

VALID_FOIL = "The bridge is not raised and Mina receives a berth."
PARAPHRASE_FOIL = "There exists a sailor who gets a berth."
UNGRAMMATICAL_FOIL = "At least one apprentice not earns a badge."
REPLIES = {
    "The bridge is raised and Mina receives a berth.": f"{VALID_FOIL}\nI denied a part.",
    "The loaves rise, and apprentice a earns a badge.": "The loaves rise.",
    "There exists a sailor who receives a berth.": PARAPHRASE_FOIL,
    "At least one apprentice earns a badge.": UNGRAMMATICAL_FOIL,
}


def make_foil_server(bias=0.0, separation=1.0):
    """Return a server that generates `REPLIES`, and judges with margin `bias` ± `separation`."""

    def get_top_tokens(prompt):
        if conclusions := re.findall("^Conclusion: (.*)", prompt, re.M):
            return [(REPLIES[conclusions[-1]], 0.0)]
        if candidate := re.search("Candidate conclusion: (.*)", prompt):
            is_positive = candidate[1] in (*REPLIES, PARAPHRASE_FOIL)
        else:
            is_positive = prompt.splitlines()[-1] in (*REPLIES, VALID_FOIL, PARAPHRASE_FOIL)
        margin = bias + (separation if is_positive else -separation)
        negative_logprob = -math.log1p(math.exp(margin))
        return sorted(
            [("YES", negative_logprob + margin), ("NO", negative_logprob)],
            key=lambda pair: -pair[1],
        )

    return MockServer(tokens=get_top_tokens)
