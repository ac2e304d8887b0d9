"""An operation key is SHA-256 of RFC 8785's JSON, however it is worked out."""

import hashlib

import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from kfm_dagster.model import keys
from kfm_dagster.model.records import Input, Recipe, Slot
from kfm_dagster.model.shared_lists import extended

# With what JSON escapes, and two characters that UTF-16 puts in the other order.
TEXT = st.text(st.sampled_from('a/"\\\0\b\n\x1f\x7f\u2028é\uffff\U0001f600'), max_size=3)
INPUTS = st.builds(Input, argument=TEXT, slot=st.builds(Slot, TEXT, TEXT), version=st.none() | TEXT)
OWN = st.tuples(
    TEXT, TEXT, st.dictionaries(TEXT, TEXT, max_size=4), st.none() | TEXT, st.lists(INPUTS, max_size=2)
)


def by_the_library(recipe):
    parts = {
        "event_key": keys.recipe_event_key(recipe),
        "dataset_version": recipe.dataset_version,
        "partition": recipe.slot.partition,
        "code_version": recipe.code_version,
        "config": dict(recipe.config),
        **dict.fromkeys(["parameters", "source", "mask"]),
        "invalidations": recipe.invalidations,
        "inputs": sorted([*keys.input_place(each), *keys.input_content(each)] for each in recipe.inputs),
        "result": recipe.result,
    }
    return "sha256:" + hashlib.sha256(rfc8785.dumps(parts)).hexdigest()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(INPUTS, max_size=2) | st.lists(INPUTS, min_size=9, max_size=10),
    st.lists(OWN, min_size=1, max_size=3),
)
def test_slots_that_share_a_list_of_inputs_keep_their_keys(inputs, slots):
    shared = tuple(inputs)
    for number, (partition, code, config, result, own) in enumerate(sorted(slots * 2, key=repr)):
        recipe = Recipe(
            slot=Slot("d", partition),
            dataset_version="v1",
            code_version=code,
            config=config,
            invalidations=number,
            inputs=extended(shared, tuple(own)),
            result=result,
        )
        assert keys.operation_key(recipe) == by_the_library(recipe)
