from kfm_dagster.provenance import mermaid, prov
from kfm_dagster.provenance.derivation import Derivation, Node, tree


def test_a_long_chain_of_diamonds_is_written_once():
    steps = range(1000)
    inputs = [tuple(str(each) for each in (n - 1, n - 2) if each >= 0) for n in steps]
    chain = Derivation(
        ("999",), tuple(Node(id=str(n), kind="version", name="a", inputs=inputs[n]) for n in steps)
    )
    lines = list(tree(chain))
    assert len(lines) == 1 + sum(map(len, inputs))
    assert max(map(len, lines)) < 100
    assert prov.turtle(chain).count("prov:Entity") == prov.json_ld(chain).count("prov:Entity") == 1000


def test_a_name_cannot_become_mermaid_syntax():
    chart = mermaid.flowchart(Derivation(("a",), (Node(id="a", kind="version", name='"]\n<b>'),)))
    assert chart.splitlines()[1:] == ['    n0["#34;]#10;#60;b#62;<br>no version"]']
