"""Ranks that someone else starts. Slurm and Open MPI are stood in for by the variables that they set."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic import SMALL

from legato import LegatoError, cluster
from legato.recipes.files import flatten

WORDS = [f"{key}={value}" for key, value in flatten(SMALL)]
FAULTY = """
import sys, legato, toys
store, out, trouble = sys.argv[1:]
settings = {"train.steps": 6, "sync.timeout": 4}
legato.train(toys.Troubled([2], trouble, rank=1), store, out=out, settings=settings)
"""


def variables(launcher, rank):
    if launcher == "srun":
        names = {"PROCID": rank, "LOCALID": rank, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "127.0.0.[1-2]"}
        return {f"SLURM_{name}": str(value) for name, value in names.items()}
    names = {"RANK": rank, "LOCAL_RANK": rank, "SIZE": 2, "LOCAL_SIZE": 2}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in names.items()}


def run_ranks(launcher, commands):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = os.environ | {"MASTER_PORT": str(free.getsockname()[1])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": Path(__file__).parent}
    ranks = [
        subprocess.Popen([sys.executable, *command], env=shared | variables(launcher, rank), **pipes)
        for rank, command in enumerate(commands)
    ]
    try:
        return [(*rank.communicate(timeout=100), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def train(source, out, *more):
    return [
        "-m",
        "legato",
        "train",
        "conformer-ctc-tiny",
        "--train",
        source,
        "--out",
        out,
        "--json",
        *WORDS,
        *more,
    ]


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_the_same_command_joins_the_ranks_of_a_launcher(store, tmp_path, launcher):
    leader, other = run_ranks(launcher, [train(store.path, tmp_path)] * 2)
    assert (json.loads(leader[0])["ranks"], leader[2], other) == (2, 0, ("", "", 0))


def test_ranks_with_another_recipe_or_corpus_are_all_refused(store, held_out, tmp_path):
    first = train(store.path, tmp_path / "a")
    for second, message in (
        (train(store.path, tmp_path / "a", "seed=1"), "differ in seed: rank 0 has 0 and rank 1 has 1"),
        (train(held_out, tmp_path / "b"), "differ in the training corpus"),
    ):
        for _, errors, status in run_ranks("mpirun", [first, second]):
            assert (message in errors, "Traceback" in errors, status) == (True, False, 2)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("crash", "Rank 1, at step 3, failed with ValueError: injected"),
        ("SIGKILL", "stopped answering"),
        ("hang", "Rank 1, at step 3, has been stuck"),
    ],
)
def test_without_a_parent_the_healthy_rank_ends_and_names_the_other(store, tmp_path, trouble, message):
    healthy, faulty = run_ranks("srun", [["-c", FAULTY, store.path, tmp_path, trouble]] * 2)
    assert message in healthy[1]
    assert "Rank 1" in healthy[1]
    assert healthy[2] != 0 != faulty[2]


def test_a_place_is_read_from_slurms_variables(monkeypatch):
    job = {"ENVIRONMENT": "BATCH", "SLURM_PROCID": "0", "SLURM_NTASKS": "20", "SLURM_JOB_ID": "9007"}
    monkeypatch.setattr(os, "environ", job)
    assert cluster.place().launcher is None  # the batch script itself
    job |= {"SLURM_STEP_NUM_TASKS": "20", "SLURM_PROCID": "17", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"}
    job |= {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_STEP_NODELIST": "r[1-2]gpu[07-09,12],cpu1"}
    assert cluster.place() == cluster.Place(17, 20, 1, 4, "srun")
    assert cluster.address(cluster.place()) == "tcp://r1gpu07:20007"


def test_a_shell_in_an_allocation_is_one_process(monkeypatch):
    for name, value in {"PROCID": 0, "NTASKS": 8, "STEP_ID": 4294967290}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert cluster.place() == cluster.Place()


def test_mpirun_on_several_machines_needs_an_address(monkeypatch):
    monkeypatch.setattr(os, "environ", variables("mpirun", 0) | {"OMPI_COMM_WORLD_SIZE": "4"})
    with pytest.raises(LegatoError, match="-x MASTER_ADDR"):
        cluster.address(cluster.place())
