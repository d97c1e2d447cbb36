"""The checks on `tune`'s objective. Objectives are written to files, as users' are, and most are never run."""

import functools
import importlib.util
import json
import linecache
import sys
import textwrap

import pytest

from torchtitan_like import ConfigError, tune
from torchtitan_like.tools.sweep import shipping, worker

SPACE = {"x": {"low": -1.0, "high": 1.0}}


@pytest.fixture
def define(project, monkeypatch):
    def define(source, where="file"):
        source = textwrap.dedent(source).lstrip("\n")
        if where == "file":
            (project / "search.py").write_text(source)
            spec = importlib.util.spec_from_file_location("search", project / "search.py")
            module = importlib.util.module_from_spec(spec)
            monkeypatch.setitem(sys.modules, "search", module)
            spec.loader.exec_module(module)
            return module.objective
        if where == "notebook":  # As IPython keeps a cell's source.
            monkeypatch.setitem(
                linecache.cache, "<notebook>", (len(source), None, source.splitlines(True), "<notebook>")
            )
        names = {"__name__": "__main__"}
        exec(compile(source, f"<{where}>", "exec"), names)
        return names["objective"]

    return define


def refusal(objective, **options):
    with pytest.raises(ConfigError) as caught:
        tune(objective, SPACE, trials=1, folder="search", **options)
    return str(caught.value)


def shipped_result(objective, self_contained=False):
    return worker.call(json.loads(json.dumps(shipping.pack(objective, self_contained))), {"x": 3})


@pytest.mark.parametrize("where", ["file", "notebook", "repl"])
def test_undefined_names_are_reported_with_their_lines_also_in_helpers(define, project, where):
    message = refusal(
        define(
            """
            def unused():
                return never_called
            def helper(x):
                return [np.sqrt(v) for v in x]
            def objective(params):
                def inner():
                    return scael
                return helper(params) * inner()
            """,
            where,
        )
    )
    assert "line 4, in helper: undefined name 'np'" in message
    assert "line 7, in objective: undefined name 'scael'" in message
    assert "never_called" not in message and not (project / "search").exists()


WRAPPED = {
    "lambda": "fine, objective = lambda p: p, lambda p: missing",
    "partial": "import functools\ndef f(p, k): return missing\nobjective = functools.partial(f, k=1)",
    "decorated": "def d(f): return lambda p: f(p)\n@d\ndef objective(p): return missing",
    "instance": "class A:\n  def __call__(self, p): return self.f()\n  def f(self): return missing\nobjective = A()",
    "method": "class A:\n  def f(self, p): return missing\nobjective = A().f",
    "table": "def f(): return missing\nTABLE = {'f': f}\ndef objective(p): return TABLE['f']()",
    "cached": "import functools\n@functools.cache\ndef f(): return missing\ndef objective(p): return f()",
    "main only": "def objective(p): return missing\nif __name__ == '__main__': missing = 1",
}


@pytest.mark.parametrize("source", WRAPPED.values(), ids=WRAPPED)
def test_an_undefined_name_is_found_however_the_function_is_reached(define, source):
    assert "undefined name 'missing'" in refusal(define(source))


@pytest.mark.parametrize("where", ["file", "notebook", "repl"])
def test_ordinary_python_raises_no_false_alarm_and_survives_the_trip(define, where):
    objective = define(
        """
        import functools, math as m
        from os.path import *
        def twice(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return 2 * function(*args, **kwargs)
            return wrapper
        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)
        def remember():
            global LATER
            LATER = 1
        def make(offset, default):
            @twice
            def objective(params: "NotImported", extra=default) -> "Missing":
                import json as j
                from collections import OrderedDict as Ordered
                nonlocal offset
                try:
                    import not_installed_anywhere
                except ImportError:
                    pass
                class Local:
                    size: int = 1
                    double = size * 2
                hint: AlsoMissing = sum(last := v for v in [w for w in range(2)])
                remember()
                match Ordered(params):
                    case {"x": x, **rest}:
                        return m.floor(x) + offset + extra + fib(5) + len(basename(j.dumps(1))) + LATER + last + hint
            return objective
        objective = make(10, 100)
        """,
        where,
    )
    assert shipped_result(objective) == {"value": 2 * (3 + 10 + 100 + 5 + 1 + 1 + 1 + 1)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def objective(p):\n  import no_such_module.x", "line 2, in objective: there is no module 'no_such_module'"),
        ("def objective(p):\n  from json import nothing", "line 2, in objective: `from json import nothing`"),
        ("def objective(): pass", "one argument"),
        ("def objective(lr, depth): pass", "(lr, depth)"),
        ("async def objective(p): pass", "neither async"),
        ("objective = 3", "must be a function"),
        ("import threading\nguard = threading.Lock()\ndef objective(p): return guard", "'guard', which objective"),
        ("def f(): return rows\nrows = (x for x in [1])\ndef objective(p): return f()", "'rows', which f uses"),
        ("def make(rows): return lambda p: rows\nobjective = make([(x for x in [1])])", "'rows'"),
        ("def objective(p, rows=(x for x in [1])): pass", "'rows'"),
        ("class A:\n  def __call__(self, p): pass\nobjective = A()\nobjective.it = (x for x in [1])", "'self.it'"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(define, project, source, message):
    assert message in refusal(define(source))
    assert not (project / "search").exists()


def test_self_contained_ships_source_and_refuses_anything_from_outside(define):
    inside = define(
        "import typing\ndef objective(p: typing.Any, k=2):\n  import math\n  return k * math.sqrt(p['x'] * 3)"
    )
    assert "import math" in shipping.pack(inside, self_contained=True)["source"]
    assert shipped_result(inside, self_contained=True) == {"value": 6}
    assert shipped_result(define("pair = (1, lambda p: -p['x']); objective = pair[1]"), True) == {"value": -3}
    outside = define(
        "import math\nK = 1\ndef make(c):\n  def f(p, k=K):\n    return math.pi * c\n  return f\nobjective = make(1)"
    )
    message = refusal(outside, self_contained=True)
    assert all(part in message for part in ("line 4, in f: 'K'", "line 5, in f: 'math'", "line 5, in f: 'c'"))
    assert "plain function" in refusal(functools.partial(inside), self_contained=True)
    assert "source" in refusal(define("def objective(p): return 1", "repl"), self_contained=True)
