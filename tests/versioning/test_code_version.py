import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kfm_dagster
from kfm_dagster.model.errors import NotCanonical
from kfm_dagster.versioning import code_version
from kfm_dagster.versioning.bytecode import shape


def load(source):
    namespace = {"__name__": "notebook"}
    exec(source, namespace)
    return namespace


# Each `@@` is filled with 1 and then with 2.
CHANGES = {
    "body": "def f(): return @@",
    "constant": "K = {'a': [@@]}\ndef f(): return K",
    "type of a constant": "K = [0, 1, 1.0][@@]\ndef f(): return K",
    "helper": "def g(): return g, @@\ndef f(): return [g() for _ in 'a']",
    "default": "def f(*, x=@@): return x",
    "keyword": "def f(): return dict(a@@=0)",
    "handler": "def f():\n try: g()\n except KeyError: return @@",
    "closure": "def make(n): return lambda: n\nf = make(@@)",
    "partial": "import functools\nf = functools.partial(lambda n: n, @@)",
    "cache": "import functools\n@functools.lru_cache\ndef g(): return @@\ndef f(): return g()",
    "decorator": "def d(g): return lambda: g()\n@d\ndef f(): return @@",
    "library decorator": "import contextlib\n@contextlib.contextmanager\ndef g(): yield @@\nf = lambda: g()",
    "dispatch": "import functools\ng = functools.singledispatch(lambda x: 0)\n"
    "g.register(int, lambda x: @@)\nf = lambda: g(1)",
    "base": "class A:\n @property\n def p(self): return @@\nclass B(A): pass\nf = lambda: B().p",
    "instance": "class A:\n def __init__(self, n): self.n = n\na = A(@@)\nf = lambda: a.n",
    "slots": "class A: __slots__ = ('n',)\na = A(); a.n = @@\nf = lambda: a.n",
    "method": "class A:\n def m(self): return @@\nf = A().m",
    "dataclass": "from dataclasses import *\n@dataclass\nclass A:\n"
    " n: list = field(default_factory=lambda: [@@])\nf = lambda: A()",
    "config": "import pydantic\nclass C(pydantic.BaseModel):\n n: int = @@\ndef f(c: 'C | None'): pass",
    "bound": "import pydantic as p\nclass C(p.BaseModel):\n n: int = p.Field(gt=@@)\ndef f(c: list[C]): pass",
    "enum": "import enum\nclass E(enum.Enum):\n A = @@\nf = lambda: E.A",
    "named tuple": "import collections\nK = collections.namedtuple('P', 'x')(@@)\nf = lambda: K",
    "regex": "import re\nK = re.compile('a' * 300 + '@@')\nf = lambda: K",
    "library function": "import math\ng = [0, math.floor, math.ceil][@@]\nf = lambda: g(1)",
    "library method": "g = {'a': @@}.get\nf = lambda: g('a')",
    "date": "import datetime\nK = datetime.date(2020, 1, @@)\nf = lambda: K",
    "getter": "import operator\nK = operator.itemgetter(@@)\nf = lambda: K",
    "array": "import numpy\nK = numpy.zeros(5000); K[2500] = @@\nf = lambda: K",
    "table": "import pandas\nK = pandas.DataFrame({'a': ['x', 'y@@']})\nf = lambda: K",
    "arrow": "import pyarrow\nK = pyarrow.table({'a': [@@]})\nf = lambda: K",
    "schema": "import pyarrow\nK = pyarrow.schema([('a@@', 'int8')])\nf = lambda: K",
    "seed": "import numpy\nK = numpy.random.default_rng(@@)\nf = lambda: K.random()",
    "query": "import sqlalchemy\nK = sqlalchemy.text('select @@')\nf = lambda: K",
    "factory": "import pydantic as p\nclass C(p.BaseModel):\n n: int = p.Field(default_factory=lambda: @@)\n"
    "def f(c: C): pass",
    "own mapping": "class A(dict):\n def __call__(self): self.k = self['k'] = 0\na = A(k=@@)\nf = lambda: a",
    "lookup by name": "K = @@\nf = lambda: globals()['K']",
    "one of several attributes": "import types\nm = types.ModuleType('m')\nm.a, m.b, m.c = 1, 2, @@\n"
    "f = lambda: (m.a, m.b, m.c)",
    "start of a counter": "n = @@\ndef f():\n global n\n n += 1",
}


@pytest.mark.parametrize("source", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen_and_a_repeat_is_not(source):
    first, again, second = (code_version(load(source.replace("@@", n))["f"]) for n in "112")
    assert first == again != second


UNSEEN = {
    "docstrings": "class A:\n 'Text @@'\ndef f():\n 'Text @@'\n class B: 'Text @@'\n return A, B",
    "unreached code": "def g(): return @@\ndef f(): return 0",
    "logger": "import logging\nlog = logging.getLogger('n@@')\nf = lambda: log.info('x')",
    "opted out": "class A:\n __kfm_opaque__ = True\na = A(); a.n = @@\nf = lambda: a",
    "shared generator": "from random import choice, seed\nseed(@@)\nf = lambda: choice('ab')",
}


@pytest.mark.parametrize("source", UNSEEN.values(), ids=UNSEEN)
def test_what_is_not_the_code_does_not_count(source):
    assert len({code_version(load(source.replace("@@", n))["f"]) for n in "12"}) == 1


STATE = {
    "list": "calls = []\ndef f(): calls.append(1)",
    "entry": "c = {'n': 0}\ndef f(): c['n'] += 1",
    "memo": "memo = {}\ndef g(x): memo[x + 1] = x\ndef f(): return len(memo), g(len(memo))",
    "nested": "by = {}\ndef f(k='a'): by.setdefault(k, []).append(1)",
    "global": "n = 0\ndef f():\n global n\n n += 1",
    "nonlocal": "def make(n):\n def f():\n  nonlocal n\n  n += 1\n return f\nf = make(0)",
    "default": "def f(seen=[]): seen.append(1)",
    "self": "class A:\n n = 0\n def bump(self): self.n += 1\na = A()\ndef f(): a.bump()",
    "class": "class A: n = 0\ndef f(): A.n += 1",
    "generator": "import random\nr = random.Random(1)\nf = lambda: r.random()",
    "cached property": "import functools\nclass A:\n @functools.cached_property\n def p(self): return 1\n"
    "a = A()\nf = lambda: a.p",
    "counter": "import collections\nc = collections.Counter()\ndef f(k='a'): c[k] += 1",
    "table": "import pandas\nt = pandas.DataFrame({'a': [1]})\ndef f(): t['b'] = t.a.sum()",
}


@pytest.mark.parametrize("source", STATE.values(), ids=STATE)
def test_running_the_body_does_not_change_its_version(source):
    f = load(source)["f"]
    before = code_version(f)
    f()
    assert code_version(f) == before == code_version(load(source)["f"])


def test_a_setting_beside_a_counter_is_still_watched():
    box = {"calls": 0, "factor": 2}

    def f():
        box["calls"] += 1
        return box["factor"]

    before = code_version(f)
    box["factor"] = 3
    assert code_version(f) != before


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("K = 1\nf = lambda: K", "K = 2"),
        ("K = {'a': 1}\nf = lambda: K.copy().pop('a')", "K['a'] = 2"),
        (
            "class A:\n @property\n def n(self): return self._n\n @n.setter\n def n(self, n): self._n = n\n"
            "a = A(); a.n = 1\nf = lambda: a.n",
            "a.n = 2",
        ),
    ],
)
def test_a_change_between_two_calls_is_seen(source, change):
    space = load(source)
    before = code_version(space["f"])
    exec(change, space)
    assert code_version(space["f"]) != before


def test_a_list_is_state_only_to_the_code_that_writes_to_it():
    space = load("rows = []\ndef writer(): rows.append(1)\ndef reader(): return rows")
    code_version(space["writer"])
    before = code_version(space["reader"])
    space["writer"]()
    assert code_version(space["reader"]) != before


def test_a_value_that_nests_without_end_is_refused():
    f = load("K = []\nfor _ in range(5000): K = [K]\nf = lambda: K")["f"]
    with pytest.raises(NotCanonical, match="code_version"):
        code_version(f)


def test_layout_does_not_count_in_real_code():
    def same(text):
        return shape(compile(text, "a", "exec")) == shape(compile(ast.unparse(ast.parse(text)), "b", "exec"))

    assert same("x = (\n (a  # why\n and b)\n or c\n)\nif x:\n\n  pass\nelse: y = (1 if a\n else 2)")
    assert all(
        same(path.read_text()) for path in (Path(kfm_dagster.__file__).parent / "sources").glob("*.py")
    )


PROJECT = """
import enum, pathlib, pydantic, lib
from kfm_dagster.versioning import code_version
DATA = pathlib.Path(__file__).parent / "data"
class Kind(enum.Enum):
    A, B, C = "abc"
class Settings(pydantic.BaseModel):
    kind: Kind = Kind.A
KINDS = {*Kind, "x", "y", ("z", 1)}
def f(settings: Settings):
    from late import LATE
    import absent_library
    return DATA, __file__, __name__, KINDS, lib.USED, LATE, settings in {"p", "q", "r"}
before = code_version(f)
pathlib.Path(lib.__file__).write_text("USED = 'edited since import'")
assert code_version(f) == before
print(before)
"""


def test_the_version_follows_own_modules_but_not_the_process_folder_or_module_name(tmp_path):
    def version(folder, *command, used=1, unused=1, late=1):
        (root := tmp_path / folder).mkdir()
        (root / "definitions.py").write_text(PROJECT)
        (root / "lib.py").write_text(f"USED = {used}\nUNUSED = {unused}")
        (root / "late.py").write_text(f"LATE = {late}")
        environment = {**os.environ, "PYTHONHASHSEED": folder}
        return subprocess.check_output([sys.executable, *command], cwd=root, env=environment)

    first = version("1", "definitions.py")
    assert version("2", "-c", "import definitions", unused=2) == first
    assert version("3", "definitions.py", used=2) != first
    assert version("4", "definitions.py", late=2) != first
