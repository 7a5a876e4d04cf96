"""What an accelerator needs, checked on a CPU that passes for one."""

import re

import jax
import numpy as np
import optax
import pytest
from support import HELD_OUT, assert_same_run, fit, network_loss, regression, sweep

import gdjax as gd
from gdjax._core import loop
from gdjax._devices import Placement
from gdjax._host import job, programs, tiles

RATES = {"learning_rate": [1e-3, 0.03, 0.1, 0.5, 5, 1e5]}


@pytest.fixture
def accelerator(monkeypatch):
    """Call it to make the switch. It gives the programs that are compiled from then on."""

    def switch(memory=np.inf):
        monkeypatch.setattr(Placement, "on_cpu", False)
        monkeypatch.setattr(Placement, "memory", memory)
        monkeypatch.setattr(programs, "_programs", cache := programs.Cache(64))
        return cache._values.values()

    return switch


def innermost_loops(text):
    """The trip count of each `while` that holds a product and no other such loop, or None."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.\-]+) [^\n]*{\n(.*?)^}", text, re.M | re.S))

    def reached(name):
        called = set(re.findall(r"%([\w.\-]+)", bodies[name])) & bodies.keys()
        return "\n".join([bodies[name], *map(reached, called)])

    def loops(code):
        found = re.findall(r" while\(.*?body=%([\w.\-]+)(.*)", code)
        return [(body, rest) for body, rest in found if " dot(" in reached(body)]

    innermost = (rest for body, rest in loops(text) if not loops(reached(body)))
    counts = (re.search(r'"known_trip_count":{"n":"(\d+)"', rest) for rest in innermost)
    return [count and int(count[1]) for count in counts]


@pytest.mark.parametrize(("batch_size", "steps"), [(8, 20), (None, 32)])
def test_the_steps_of_a_block_have_a_fixed_trip_count(batch_size, steps, accelerator):
    trips = steps // loop._STEPS_PER_LAUNCH
    compiled, options = accelerator(), {"data": regression(320), "batch_size": batch_size}
    fit(**options)
    sweep(RATES, **options)
    assert [innermost_loops(x.advance.as_text()) for x in compiled] == [[trips]] * 2
    traced = jax.jit(lambda rate: fit(learning_rate=rate, **options).params).lower(0.1)
    assert trips in innermost_loops(traced.compile().as_text())


@pytest.mark.parametrize("batch_size", [1, 7, None])
@pytest.mark.slow
def test_the_steps_that_a_block_discards_change_nothing(batch_size, accelerator, monkeypatch, x64):
    options = {"batch_size": batch_size, "steps": 211, "trajectory": True, "gtol": 0.02}
    options |= {"validation_data": HELD_OUT, "patience": 3}
    runs, lone = sweep(RATES, **options), fit(**options)
    accelerator()
    monkeypatch.setattr(tiles.Tiling, "chunk_end", lambda _, step: step + 45)
    for run, same in zip([*sweep(RATES, **options), fit(**options)], [*runs, lone], strict=True):
        assert_same_run(run, same, 1e-7, 1e-12)


def test_the_state_stays_on_the_device_between_chunks(accelerator, monkeypatch):
    accelerator()
    events, advance, to_numpy = [], tiles.Tiling.advance, np.asarray

    def advancing(tiling, run, start, stop):
        events.append("chunk" if isinstance(run.params[1], jax.Array) else "upload")
        return advance(tiling, run, start, stop)

    def converting(array, *more, **options):
        if isinstance(array, jax.Array) and array.shape[1:] == (3,):
            events.append("fetch")
        return to_numpy(array, *more, **options)

    monkeypatch.setattr(tiles.Tiling, "advance", advancing)
    monkeypatch.setattr(np, "asarray", converting)
    monkeypatch.setattr(job, "CHUNK_SECONDS", 0)
    sweep({"learning_rate": [0.01, 0.02]}, optimizer=optax.adam, steps=40, progress=True)
    assert re.fullmatch("(fetch)+upload(chunk){39}(fetch)+", "".join(events))


@pytest.mark.slow
@pytest.mark.optimised
def test_tiles_fit_in_the_devices_memory(accelerator):
    def call():
        start = gd.models.init_mlp(jax.random.key(0), [3, 64, 1])
        grid = {"learning_rate": np.logspace(-4, -2, 64)}
        return sweep(grid, regression(2000), network_loss, start, batch_size=None, steps=2)

    def needs(compiled):
        used = (program.advance.memory_analysis() for program in compiled)
        return max(x.temp_size_in_bytes + x.argument_size_in_bytes for x in used)

    compiled, limit = accelerator(), 40 * 2**20
    expected = call()
    assert needs(compiled) > limit
    compiled = accelerator(limit)
    assert call().loss == pytest.approx(expected.loss, rel=1e-4)
    assert needs(compiled) < limit / 4


def test_more_state_than_the_device_holds_is_refused(accelerator):
    accelerator(2**20)
    with pytest.raises(ValueError, match="a device has"):
        gd.minimize(lambda x: x @ x, np.ones(10**5), learning_rate=0.1, steps=1)


def test_a_custom_rule_gets_the_highest_precision_too(accelerator):
    product = jax.custom_vjp(lambda X, w: X @ w)
    product.defvjp(lambda X, w: (X @ w, X), lambda X, slope: (None, slope @ X))
    compiled = accelerator()
    fit(loss=lambda p, X, y: ((product(X, p["w"]) - y) ** 2).mean(), batch_size=None)
    products = re.findall(r" dot\(.*", next(iter(compiled)).advance.as_text())
    assert len(products) >= 2
    assert all("highest" in line for line in products)
