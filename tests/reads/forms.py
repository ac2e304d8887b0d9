"""Ways in which a body reads something. In each, `it` gives 1, and after the change 2."""

from dataclasses import dataclass, field

import pandas as pd


@dataclass
class Form:
    """`named` must be among the plan's reasons. A change is to files, to the environment, or an edit."""

    named: str
    code: str
    files: dict = field(default_factory=dict)
    changed: dict = field(default_factory=dict)
    edit: tuple = ()
    variables: dict = field(default_factory=dict)


def body(lines, head="", arguments="seed", options=""):
    inside = "\n".join(f"    {line}" for line in lines.split("\n"))
    return f"{head}\n@kfm.asset({options})\ndef it({arguments}):\n{inside}\n"


def text(lines, name="n.txt", shape="{}", **more):
    return Form(name, body(lines, **more), {name: shape.format(1)}, {name: shape.format(2)})


def csv(lines, name="n.csv", **more):
    return text(lines, name, "n\n{}\n", **more)


def parquet(lines, name="n.parquet", named=None, **more):
    before, after = ({name: pd.DataFrame({"n": [n]}).to_parquet} for n in (1, 2))
    return Form(named or name, body(lines, **more), before, after)


def variable(lines, name="KFM_TEST_N", **more):
    return Form(name, body(lines, **more), variables={"KFM_TEST_N": "1"})


def edited(named, lines, head, edit=("1 + 0", "2 + 0"), files=None, **more):
    return Form(named, body(lines, head, **more), files or {}, edit=edit)


# Put together at run time, so that no string in the code names the file.
N = '".".join(["n", "{}"])'.format
POLARS, DUCKDB = "import polars as pl", "import duckdb"
RESOURCE = """
class Base(dg.ConfigurableResource):
    def get(self):
        return 0

class Real(Base):
    n: int
    def get(self):
        return self.n * (1 + 0)

RESOURCES = {"store": Real(n=1)}
"""
STORE = {"arguments": "seed, store: Base", "options": "volatile=False"}
LIBRARY = "site-packages/fake_lib-{0}.dist-info/METADATA"

FORMS = {
    "a global in a pandas query": edited(
        "MOST", 'return len(pd.DataFrame({"n": [1, 2]}).query("n <= @MOST"))', "MOST = 1 + 0"
    ),
    "a global table in SQL": edited(
        "rates",
        'return duckdb.sql("select n from rates").fetchall()[0][0]',
        f'{DUCKDB}\nrates = pd.DataFrame({{"n": [1 + 0]}})',
    ),
    "a global table in the SQL of a file": edited(
        "rates",
        'return duckdb.sql(Path("q.sql").read_text()).fetchall()[0][0]',
        f'{DUCKDB}\nrates = pd.DataFrame({{"n": [1 + 0]}})',
        files={"q.sql": "select n from rates"},
    ),
    "a library's setting, assigned": edited(
        "settings of calendar",
        "return calendar.day_name.ours",
        "import calendar\ncalendar.day_name.ours = 1 + 0",
    ),
    "a library's setting, by a call": edited(
        "settings of csv",
        'return len(csv.get_dialect("ours").lineterminator)',
        'import csv\nN = 1 + 0\ncsv.register_dialect("ours", lineterminator="x" * N)',
    ),
    "read_text": text(f"return int(Path({N('txt')}).read_text())"),
    "a file beside the module": text(
        "return int((Path(__file__).parent / 'q' / 'n.sql').read_text())", "q/n.sql"
    ),
    "pandas": csv(f"return int(pd.read_csv({N('csv')}).n[0])"),
    "pandas parquet": parquet(f"return int(pd.read_parquet({N('parquet')}).n[0])"),
    "polars": parquet(f"return pl.read_parquet({N('parquet')}).item()", head=POLARS),
    "polars by name": csv(f"return read_csv({N('csv')}).item()", head="from polars import read_csv"),
    "polars glob": parquet(
        "return pl.scan_parquet('d/*.parquet').collect().item()", "d/n.parquet", "d/*", head=POLARS
    ),
    "a lazy frame at module level": csv(
        "return LAZY.collect().item()", head=f"{POLARS}\nLAZY = pl.scan_csv('n.csv')"
    ),
    "pyarrow": parquet(
        f"return pq.read_table({N('parquet')})['n'][0].as_py()", head="import pyarrow.parquet as pq"
    ),
    "pyarrow csv": csv(f"from pyarrow import csv\nreturn csv.read_csv({N('csv')})['n'][0].as_py()"),
    "a pyarrow dataset": parquet(
        "return ds.dataset('d').to_table()['n'][0].as_py()",
        "d/n.parquet",
        "is in d",
        head="import pyarrow.dataset as ds",
    ),
    "duckdb": csv(
        f"one = pd.DataFrame({{'k': [1]}})\nname = {N('csv')}\n"
        "return duckdb.sql(f\"select n * k from '{name}', one\").fetchall()[0][0]",
        head=DUCKDB,
    ),
    "a duckdb connection": csv(f"return duckdb.connect().read_csv({N('csv')}).fetchall()[0][0]", head=DUCKDB),
    "geopandas": text(
        f"return int(gpd.read_file({N('geojson')}).n[0])",
        "n.geojson",
        '{{"type": "Feature", "properties": {{"n": {}}}, "geometry": null}}',
        head="import geopandas as gpd",
    ),
    "a template's loader": text(
        f"return int(ENV.get_template({N('j2')}).render())",
        "n.j2",
        head="import jinja2\nENV = jinja2.Environment(loader=jinja2.FileSystemLoader('.'))",
    ),
    "in a thread": text(
        f"return int(ThreadPoolExecutor().submit(Path({N('txt')}).read_text).result())",
        head="from concurrent.futures import ThreadPoolExecutor",
    ),
    "a file that is returned": text(f"return Path({N('txt')})"),
    "a folder": Form(
        "folder d", body("return len(list(Path('d').glob('*.x')))"), {"d/a.x": ""}, {"d/b.x": ""}
    ),
    "a file that was missing": Form(
        "n.txt is there", body(f"return 1 + Path({N('txt')}).exists()"), {}, {"n.txt": ""}
    ),
    "a link's target": Form(
        "link prod",
        body("return int(Path('prod').resolve().name)"),
        {"prod": lambda path: path.symlink_to("1")},
        {"prod": lambda path: (path.unlink(), path.symlink_to("2"))},
    ),
    "depends_on": Form(
        "d/*.x", body("return 1 + 0", options="depends_on=['d/*.x']"), {"d/a.x": "1"}, {"d/a.x": "2"}
    ),
    "a probe": text(
        "return int(sqlite3.connect('x.db').execute('select ?', [mark()]).fetchone()[0])",
        "mark",
        head="def mark():\n    return subprocess.check_output(['cat', 'ma' + 'rk'.strip()]).decode()",
        options="depends_on=[mark]",
    ),
    "a script through Pipes": text(
        "pipes.run(command=[sys.executable, 'script.py'], context=context)\n"
        "return int(Path('out').read_text())",
        "script.py",
        "open('out', 'w').write('{}')",
        head="RESOURCES = {'pipes': dg.PipesSubprocessClient()}",
        arguments="context, seed, pipes: dg.PipesSubprocessClient",
        options="volatile=False",
    ),
    "a module that is found at run time": text(
        "return importlib.import_module('plug' + str('in')).N", "plugin.py", "N = {}", head="import importlib"
    ),
    "environ": variable("return int(os.environ['_'.join(['KFM_TEST', 'N'])])"),
    "getenv in a helper": variable(
        "return get()", head="def get():\n    return int(os.getenv('KFM_TEST_N', 0))"
    ),
    "EnvVar": variable("return int(dg.EnvVar('_'.join(['KFM_TEST', 'N'])).get_value())"),
    "expandvars": variable("return int(os.path.expandvars('$kfm_test_n'.upper()))"),
    "a copy of the environment": variable("return int(dict(os.environ)['KFM_TEST_N'])"),
    "a prefix in the environment": variable(
        "return sum(int(v) for k, v in os.environ.items() if k.startswith('KFM_TEST_'))", "KFM_TEST_*"
    ),
    "a resource's setting": edited("store.n", "return store.get()", RESOURCE, ("n=1", "n=2"), **STORE),
    "a resource's method": edited("Real.get", "return store.get()", RESOURCE, **STORE),
    "a resource's variable": variable(
        "return store.get()",
        "store.n",
        head=RESOURCE.replace("n=1", "n=dg.EnvVar.int('KFM_TEST_N')"),
        **STORE,
    ),
    "a file that a resource loads beforehand": text(
        "return table",
        head="class Table(dg.ConfigurableResource):\n    path: str\n    def create_resource(self, _):\n"
        "        return int(Path(self.path).read_text())\nRESOURCES = {'table': Table(path='n.txt')}",
        arguments="seed, table: dg.ResourceParam[int]",
        options="volatile=False",
    ),
    "a nested resource": edited(
        "outer.inner.n",
        "return outer.inner.get()",
        f"{RESOURCE}class Outer(dg.ConfigurableResource):\n    inner: Base\n"
        f"RESOURCES = {{'outer': Outer(inner=Real(n=1))}}",
        ("n=1", "n=2"),
        arguments="seed, outer: Outer",
        options="volatile=False",
    ),
    "a plain object as a resource": edited(
        "code",
        "return thing.n",
        "class Thing:\n    def __init__(self, n):\n        self.n = n\nRESOURCES = {'thing': Thing(1 + 0)}",
        arguments="seed, thing: dg.ResourceParam[object]",
        options="volatile=False",
    ),
    "a setting that goes back to its default": edited(
        "store.n", "return store.get()", RESOURCE.replace("n: int", "n: int = 2"), ("n=1", ""), **STORE
    ),
    "a library's object as a resource": edited(
        "makes thing",
        "return thing.n",
        "sys.path.append(os.path.abspath('site-packages'))\nimport boxes\n"
        "RESOURCES = {'thing': boxes.Box(1 + 0)}",
        files={"site-packages/boxes.py": "class Box:\n def __init__(self, n):\n  self.n = n"},
        arguments="seed, thing: dg.ResourceParam[object]",
        options="volatile=False",
    ),
    "a configured function as a resource": edited(
        "thing.n",
        "return context.resources.thing",
        "@dg.resource(config_schema={'n': int})\ndef made(context):\n"
        "    return context.resource_config['n']\n"
        "RESOURCES = {'thing': made.configured({'n': 1 + 0})}",
        arguments="context, seed",
        options="volatile=False, required_resource_keys={'thing'}",
    ),
    "another asset": edited("other", "return other(seed)", "@kfm.asset\ndef other(seed):\n    return 1 + 0"),
    "an op": edited("other", "return other()", "@dg.op\ndef other():\n    return 1 + 0"),
    "a method of an input": edited(
        "Model",
        "return model.predict()",
        "import models\n@kfm.asset\ndef model(seed):\n    return models.Model()",
        ("1 + 0", "2 + 0", "models.py"),
        {"models.py": "class Model:\n    def predict(self):\n        return 1 + 0"},
        arguments="model",
    ),
    "an accessor": edited(
        "Mine.n",
        "return pd.DataFrame().mine.n()",
        "@pd.api.extensions.register_dataframe_accessor('mine')\nclass Mine:\n"
        "    def __init__(self, frame):\n        pass\n    def n(self):\n        return 1 + 0",
    ),
    "a subclass": edited(
        "Child.n",
        "return Parent.__subclasses__()[0]().n()",
        "class Parent:\n    pass\nclass Child(Parent):\n    def n(self):\n        return 1 + 0",
    ),
    "a helper under wrapt": edited(
        "helper",
        "return helper()",
        "import wrapt\n@wrapt.decorator\ndef passing(wrapped, _, args, kwargs):\n"
        "    return wrapped(*args, **kwargs)\n"
        "@passing\ndef helper():\n    return 1 + 0",
    ),
    "a template": edited(
        "TEMPLATE",
        "return int(TEMPLATE.render())",
        "import jinja2\nTEMPLATE = jinja2.Template('{{ 1 + 0 }}')",
    ),
    "a template's filter, in another module": edited(
        "code",
        "return int(ENV.from_string('{{ 0 | f }}').render())",
        "from templates import ENV",
        ("1 + 0", "2 + 0", "templates.py"),
        {
            "templates.py": "import jinja2\nENV = jinja2.Environment()\ndef f(_):\n    return 1 + 0\n"
            "ENV.filters['f'] = f"
        },
    ),
    "a grouper": edited(
        "GROUPER",
        "return pd.DataFrame({'d': pd.to_datetime(['2020-01-01', '2020-02-01'])}).groupby(GROUPER).ngroups",
        "FREQUENCY = 'YS'\nGROUPER = pd.Grouper(key='d', freq=FREQUENCY)",
        ("'YS'", "'MS'"),
    ),
    "an engine's URL": edited(
        "ENGINE",
        "return int(ENGINE.url.database[0])",
        "import sqlalchemy\nENGINE = sqlalchemy.create_engine('sqlite:///1.db')",
        ("1.db", "2.db"),
    ),
    "a stated version": edited("code changed (it)", "return 1 + 0", "", options="code_version='1'"),
    "a library": Form(
        "fake_lib went from 1 to 2",
        body("return fake_lib.n()", "sys.path.append(os.path.abspath('site-packages'))\nimport fake_lib"),
        *(
            {
                "site-packages/fake_lib.py": f"def n():\n    return {n}",
                LIBRARY.format(1): f"Name: fake_lib\nVersion: {n}\n",
            }
            for n in (1, 2)
        ),
    ),
    "a head that is loaded": Form(
        "seed",
        body("return IO.load('seed') - 9", arguments="", options="deps=[seed]"),
        {},
        {"seed.txt": "11"},
    ),
    "an input's file name": edited(
        "file name of input named",
        "return int(named.stem)",
        "@kfm.asset\ndef named(seed):\n    (path := Path(f'{1 + 0}.txt')).write_text('same')\n"
        "    return path",
        arguments="named",
    ),
    "its own metadata": edited(
        "metadata",
        "return context.assets_def.get_asset_spec().metadata['n']",
        "",
        arguments="context, seed",
        options="metadata={'n': 1 + 0}",
    ),
}

UNWATCHED = {
    "the database x.db": body("return sqlite3.connect('x.db').execute('select 1').fetchone()[0]"),
    "the database y.duckdb": body(
        "return duckdb.connect('y.duckdb').sql('select 1').fetchall()[0][0]",
        f"{DUCKDB}\nduckdb.connect('y.duckdb').close()",
    ),
    "the database behind CON": body(
        "return CON.execute('select 1').fetchone()[0]", "CON = sqlite3.connect('x.db')"
    ),
    "the database behind VIEWS": body(
        "return VIEWS.sql('from v').fetchall()[0][0]",
        f"{DUCKDB}\nVIEWS = duckdb.connect()\nVIEWS.execute('create view v as select 1')",
    ),
    "the database z.db": body(
        "return int(pd.read_sql('select 1 n', ENGINE).n[0])",
        "import sqlalchemy\nENGINE = sqlalchemy.create_engine('sqlite:///z.db')\nENGINE.connect().close()",
    ),
    "the network (127.0.0.1)": body(
        "with socket.create_server(('127.0.0.1', 0)) as server:\n"
        "    socket.create_connection(server.getsockname()).close()\n"
        "    return 1",
        "import socket",
    ),
    "the subprocess true": body("return subprocess.run(['true']).returncode + 1"),
    "the clock (today() in it)": body("return int(date.today().year > 0)", "from datetime import date"),
    "the clock (now() in it)": body("return int(pd.Timestamp.now().year > 0)"),
    "the clock (time.time() in it)": body("import time\nreturn int(time.time() > 0)"),
    "the file seed.log, which": body(
        "Path('seed.log').open('a').write('x')\nreturn int(bool(Path('seed.log').read_text()))"
    ),
}

ORDINARY = {
    "a log and a stopwatch": body(
        "started = time.time()\nwith open('calls.log', 'a') as log:\n"
        "    log.write(f'{time.time() - started}')\n"
        "context.log.info('done')\nLOG.warning('done')\nreturn seed",
        "import logging, time\nLOG = logging.getLogger('x')\nLOG.addHandler(logging.FileHandler('x.log'))",
        arguments="context, seed",
    ),
    "temporary files": body(
        "with tempfile.TemporaryDirectory() as folder:\n    (Path(folder) / 'a').mkdir()\n"
        "    pd.DataFrame({'n': [seed]}).to_parquet(f'{folder}/a/n.parquet')\n"
        "    return pd.read_parquet(f'{folder}/a')",
        "import tempfile",
    ),
    "a returned temporary file": body(
        "with tempfile.NamedTemporaryFile('w', delete=False, dir='.') as file:\n    file.write('x')\n"
        "return Path(file.name)",
        "import tempfile",
    ),
    "a file that it writes and reads back": body(
        "Path('out').mkdir(exist_ok=True)\npl.DataFrame({'n': [seed]}).write_parquet('out/n.parquet')\n"
        "return pl.read_parquet('out/n.parquet')",
        POLARS,
    ),
    "a file that it replaces": body(
        "if os.path.exists('r.txt'):\n    os.remove('r.txt')\nPath('r.tmp').write_text('x')\n"
        "os.replace('r.tmp', 'r.txt')\nshutil.copy2('r.txt', 's.txt')\nreturn seed",
        "import shutil",
    ),
    "databases in memory": body(
        "frame = pd.DataFrame({'n': [seed]})\nframe.to_sql('t', con := sqlite3.connect(':memory:'))\n"
        "return [con.execute('select n from t').fetchone()[0], "
        "duckdb.sql('select n from frame').fetchall()[0][0]]",
        DUCKDB,
    ),
    "a caught error's traceback": body(
        "try:\n    1 / 0\nexcept ZeroDivisionError:\n    traceback.format_exc()\nreturn seed",
        "import traceback",
    ),
    "a variable that it sets": body("os.environ['KFM_TEST_N'] = '5'\nreturn os.environ.pop('KFM_TEST_N')"),
    "time zones and a late import": body(
        "import scipy.stats, zoneinfo\n"
        "return [str(zoneinfo.ZoneInfo('America/Chicago')), float(scipy.stats.norm.cdf(0))]"
    ),
    "another asset's key": body("return seed_again.key.to_user_string()", "seed_again = seed"),
}
