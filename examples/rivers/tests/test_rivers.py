import assets
import dagster as dg
import pandas as pd
import pytest

from definitions import RESOURCES, defs

TABLE = pd.DataFrame({"station": "A1", "day": ["2025-03-01", "2025-03-02"], "flow": [4.0, -999.0]})


def test_the_definitions_load():
    dg.Definitions.validate_loadable(defs)


def test_a_negative_flow_is_a_fault():
    context = dg.build_asset_context()
    readings, faults = assets.sort_readings(context, raw_readings=TABLE)
    assert (list(readings.flow), list(faults.flow)) == ([4.0], [-999.0])
    assert context.get_output_metadata("readings") == {"sound_share": 0.5}


def test_the_lowest_flow_can_be_set():
    context = dg.build_asset_context(asset_config={"lowest_flow": 5.0})
    readings, _ = assets.sort_readings(context, raw_readings=TABLE)
    assert readings.empty


def test_only_a_table_can_be_sorted():
    with pytest.raises(dg.DagsterTypeCheckDidNotPass):
        assets.sort_readings(dg.build_asset_context(), raw_readings=[])


def test_a_repeated_reading_fails_the_check():
    assert assets.one_reading_a_day(TABLE).passed
    assert not assets.one_reading_a_day(pd.concat([TABLE, TABLE])).passed


def test_the_download_has_every_reading():
    assert len(dg.materialize([assets.raw_readings]).output_for_node("raw_readings")) == 10


def test_every_reading_is_sound_or_a_fault():
    result = dg.materialize_to_memory([assets.raw_readings, assets.sort_readings])
    assert (len(result.asset_value("readings")), len(result.asset_value("faults"))) == (7, 3)


def test_the_whole_pipeline():
    result = dg.materialize(dg.load_assets_from_modules([assets]), resources=RESOURCES)
    assert result.asset_value("flow_chart") == assets.REPORTS / "flow.svg"
    assert result.asset_value("flow_chart").read_text().count("<rect") == 4
    assert "| B1 | 2 |" in (assets.REPORTS / "faults.md").read_text()
