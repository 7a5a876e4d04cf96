"""Streamed data, several devices and several hosts."""

import socket

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_run, fit, output_of, own_threads, python, regression, sweep

from gdjax import _devices
from gdjax._data import stream
from gdjax._host import job

X, y = regression(1003)
OPTIONS = {"steps": 300, "gtol": 1e-9}


class Rows:
    """Reads rows on demand, and remembers how many."""

    def __init__(self, array, fails_after=np.inf):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.reads, self.fails_after = [], fails_after

    def __getitem__(self, index):
        if len(self.reads) > self.fails_after:
            raise OSError("the disk is gone")
        self.reads.append(len(self.array[index]))
        return self.array[index]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_ELEMENTS", 512)


def assert_same_training(run, expected):
    """The steps are the same; scores add up in other groups."""
    assert np.array_equal(run.params["w"], expected.params["w"])
    assert_same_run(run, expected, 1e-5)


@pytest.mark.parametrize("shuffle", [True, False])
def test_files_give_the_in_memory_result(shuffle, tmp_path):
    np.save(tmp_path / "table.npy", np.column_stack([X, y]))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    expected, threads = (
        fit((X, y), validation_data=(X, y), shuffle=shuffle, **OPTIONS),
        own_threads(),
    )
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["X"], file["y"] = X, y
        for data in ((table[:, :3], table[:, 3]), (file["X"], file["y"])):
            assert_same_training(
                fit(data, validation_data=data, shuffle=shuffle, **OPTIONS), expected
            )
    assert own_threads() == threads


def test_rows_are_read_in_blocks_also_by_a_sweep():
    grid, rows = {"learning_rate": [0.01, 0.1, 50], "seed": [0, 1]}, Rows(X)
    for run, same in zip(sweep(grid, (rows, y)), sweep(grid, (X, y)), strict=True):
        assert_same_run(run, same, 1e-3)
    assert max(rows.reads) <= 256


def test_batch_descent_loads_the_rows():
    assert_same_run(fit((Rows(X), y), batch_size=None), fit((X, y), batch_size=None))


def test_data_too_large_for_the_device_is_streamed(monkeypatch):
    expected, served, serve = fit((X, y)), [], stream.Reader.serve
    monkeypatch.setattr(_devices.Placement, "memory", 2000)
    monkeypatch.setattr(stream.Reader, "serve", lambda *a: served.append(1) or serve(*a))
    assert_same_training(fit((X, y)), expected)
    assert served


def test_errors_in_a_stream_reach_the_user():
    with pytest.raises(OSError, match="the disk is gone") as caught:
        fit((Rows(X, fails_after=40), y), epochs=50)
    assert_same_training(fit((X, y), epochs=50, resume=caught.value.result), fit((X, y), epochs=50))
    for value, message in ((np.nan, "column 1 holds nan in row 902"), (1e300, "does not fit")):
        bad = X.copy()
        bad[902, 1] = value
        with pytest.raises(ValueError, match=message):
            fit((Rows(bad), y))


def test_a_block_is_read_once_however_short_the_chunks(monkeypatch):
    monkeypatch.setattr(job, "CHUNK_SECONDS", 0)
    fit((Rows(X), y), epochs=1)  # From here on, a chunk is one step.
    rows = Rows(X)
    fit((rows, y), epochs=1)
    assert sum(rows.reads) < 4 * len(X)  # the epoch, two scores and a sample


@pytest.mark.parametrize("skipped", [0, 2**13])
def test_chunked_hdf5_is_read_in_slabs_where_rows_are_close(skipped, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_SKIPPED_ELEMENTS", skipped)
    indices, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda x, i: indices.append(i) or read(x, i))
    with h5py.File(tmp_path / "data.h5", "w") as file:
        features = file.create_dataset("X", data=X, chunks=(64, 1))
        assert_same_training(fit((features, y), epochs=1), fit((X, y), epochs=1))
    assert all(isinstance(index, slice) for index in indices) == bool(skipped)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.int64])
def test_streaming_keeps_64_bits_inside_a_context(dtype):
    def loss(p, x):
        return jnp.mean(jnp.abs(x - 2**40 - p) ** 2)

    values = (2**40 + np.arange(100).reshape(50, 2)).astype(dtype)
    with jax.enable_x64(True):
        assert_same_run(fit(Rows(values), loss, 0.0), fit(values, loss, 0.0), 1e-12)


COMPARE = """
import jax, numpy as np, optax
from support import *

options = {"validation_data": HELD_OUT, "optimizer": optax.adam, "batch_size": 7, "steps": 60}
grid = {"learning_rate": [1e-3, 0.003, 0.01, 0.03, 0.1, 1e30, 0.2], "seed": [0, 1]}
spread = {"devices": jax.devices()}
runs = sweep(grid, prune=True, **options, **spread, **extra)
for run, same in zip(runs, sweep(grid, prune=True, **options), strict=True):
    assert_same_run(run, same, 1e-3, 1e-6)
for size in (7, None):
    run = fit(**options | {"batch_size": size}, **spread)
    assert_same_run(run, fit(**options | {"batch_size": size}), 1e-3, 1e-6)

from gdjax._host.programs import _programs
texts = [p.advance.as_text() for p in _programs._values.values()]
print(len(jax.devices()), len(runs), sum("num_partitions=4" in text for text in texts))
"""


def test_four_devices():
    assert output_of(python("extra = {}" + COMPARE, JAX_NUM_CPU_DEVICES="4")).split() == [
        "4",
        "14",
        "3",
    ]


@pytest.mark.slow
def test_two_hosts_each_get_the_whole_sweep(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = """
import sys, jax
address, rank, folder = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
extra = {"checkpoint": folder}
"""
    hosts = [
        python(code + COMPARE, address, rank, tmp_path, JAX_NUM_CPU_DEVICES="2") for rank in (0, 1)
    ]
    try:
        assert [output_of(host).split()[-3:] for host in hosts] == [["4", "14", "3"]] * 2
    finally:
        for host in hosts:
            host.kill()
    assert len(list(tmp_path.iterdir())) == 1
