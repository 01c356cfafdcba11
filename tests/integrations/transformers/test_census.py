"""A sample of the census, which writes the table of known models."""

import pytest

from ringattn.testing import run_on_ranks
from tests.integrations import zoo

from ringattn.integrations.transformers.known_models import TABLE  # isort: skip
from scripts.census.trial import EXACT, REFUSED, trial  # isort: skip

SAMPLE = {
    "CohereForCausalLM": EXACT,
    "GraniteMoeForCausalLM": EXACT,
    "Mamba2ForCausalLM": EXACT,
    "Llama4ForConditionalGeneration": EXACT,
    "PaliGemmaForConditionalGeneration": EXACT,
    "JetMoeForCausalLM": REFUSED,
    "MptForCausalLM": REFUSED,
}


@pytest.mark.parametrize("name", SAMPLE)
def test_the_table_says_what_the_census_finds(name):
    result = run_on_ranks(trial, 2, name, name.endswith("Generation"))[0]
    assert result.verdict == SAMPLE[name], result
    assert all(TABLE["recurrent"][layer] == functions for layer, functions in result.recurrent)
    if result.verdict == EXACT and zoo.transformers.__version__ in TABLE["transformers"]:
        assert set(result.layers) <= set(TABLE["layers"][result.model_type])
