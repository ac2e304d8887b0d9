"""What `kfm --branch NAME diff` shows, and what it keeps to itself."""

from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.branches.homes import made_once
from tests.cli.shell import PIPELINE, define, deliver, run

NASTY = "a|b `c` <img src=x> \\| [d](http://e) @f\n# g"
CHANGED = PIPELINE.replace(
    "    return raw\n",
    f"""    more = pd.DataFrame({{"place": [{NASTY!r}], "n": [1]}})
    if raw.n.max() == 7:
        raise ValueError
    table = pd.concat([raw[1:].assign(n=raw.n[1:] - 2), more])
    return table.astype({{"n": float}}).assign(**{{{NASTY!r}: 0}})
""",
).replace('"n must be positive"', repr(NASTY))


def try_a_change():
    define(PIPELINE)
    for file, n in {"2020_1": 5, "2021_1": 2, "2022_1": 7}.items():
        deliver(file, n)
    run("materialize raw counts")
    assert run("--branch fix diff --json") == {"branch": "fix", "datasets": []}
    define(CHANGED)
    deliver("2023_1", 9)
    run("--branch fix materialize raw counts", code=1)


tried = made_once(try_a_change)


def shown():
    return "".join(run(f"--branch fix diff counts{form}") for form in ("", " --format markdown")) + str(
        run("--branch fix diff counts --json")
    )


def test_it_gives_partitions_schema_rows_and_verdicts_and_users_text_stays_text(tried):
    raw, counts = run("--branch fix diff --json")["datasets"]
    assert (raw["partitions"]["added"], raw["rows"]["added"]) == (1, 2)
    assert {name: n for name, n in counts["partitions"].items() if n} == {
        "added": 1,
        "changed": 2,
        "failed": 1,
    }
    assert counts["rows"] == {"added": 4, "removed": 2, "changed": 2}
    assert counts["schema"] == [
        {"name": NASTY, "old": None, "new": "int64"},
        {"name": "n", "old": "int64", "new": "float64"},
    ]
    assert [(each["gate"], each["passed"], each["rejected"]) for each in counts["gates"][:2]] == [
        ("positive", 2, 1),
        ("modest", 3, 0),
    ]
    assert [(each["change"], each["refused"]) for each in counts["details"]] == [
        *[("changed", None), ("changed", "rejected"), ("failed", None), ("added", None)]
    ]
    assert counts["details"][0]["keys"] == {
        "added": [[NASTY]],
        "removed": [["Abilene"]],
        "changed": [["Wichita"]],
    }
    assert counts["details"][1]["keys"] is None
    [one] = run("--branch fix diff counts --partition 2020 --key n --json")["datasets"]
    assert one["rows"] == {"added": 1, "removed": 1, "changed": 1}

    html = MarkdownIt("commonmark").enable("table").render(run("--branch fix diff --format markdown"))
    as_text = "<code>a|b `c` &lt;img src=x&gt; \\| [d](http://e) @f\\n# g</code>"
    assert html.count(as_text) == html.count("@f") == 3
    assert html.count("<td") == 2 * 7
    assert "only on a branch" in run("diff counts --format markdown", code=2)
    assert "--from" in run("--branch fix diff counts --from 1", code=2)


@pytest.mark.parametrize("cause", ["declared", "upstream in production", "taken down", "held"])
def test_protected_or_held_data_gets_only_counts(tried, cause):
    assert "Wichita" in shown()
    code = Path("definitions.py").read_text()
    restricted = 'kfm.Governance(care_label="restricted", license="CC0-1.0", steward="Office")'
    restricted += ', description="Places."'
    if cause == "declared":
        define(CHANGED.replace('care_label="public"', 'care_label="sensitive"'))
    elif cause == "upstream in production":
        define(PIPELINE.replace("partitions_def=years)", f"partitions_def=years, governance={restricted})"))
        run("materialize raw --partition 2020")
        Path("definitions.py").write_text(code)
    elif cause == "taken down":
        run("takedown raw --reason consent --yes")
    else:
        deliver("2020_2", 500)
        run("--branch fix materialize raw counts --partition 2020", code=1)
    text = shown()
    assert "only counts are shown" in text
    assert [each for each in ("Wichita", "Abilene", "img", "2020", "place", "float") if each in text] == []
    [counts] = run("--branch fix diff counts --json")["datasets"]
    # The rejected result is to be judged again when the branch's own rules for it have changed.
    stale, removed = (1, 1) if cause in ("declared", "taken down") else (0, 2)
    assert (counts["partitions"]["stale"], counts["rows"]["removed"]) == (stale, removed)
    assert counts["columns"]["added"] == 1
