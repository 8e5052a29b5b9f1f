"""Train a sharded model on 2 ranks, save it to S3 with its optimizer, and resume on 3 ranks."""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import cloudbundle as cb
import moto_fixtures
from cloudbundle.integrations import torch as cbt


def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5))


def train(model, optimizer, steps):
    for step in steps:
        model(torch.full((4, 8), 1 / step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def state_of(model, optimizer, step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def worker(rank, world_size, rendezvous, folder):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=world_size)
    model = fully_shard(build(), mesh=init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    manager = cb.CheckpointManager(folder, max_to_keep=2)

    done = 0
    if path := manager.latest():
        state = cbt.load(path, state_of(model, optimizer, 0))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        done = state["step"]

    train(model, optimizer, range(done + 1, done + 6))
    cbt.save(manager.path(done + 5), state_of(model, optimizer, done + 5))
    if rank == 0:
        print(f"{world_size} ranks went on from step {done}, and saved", manager.record(done + 5))
    dist.destroy_process_group()


def main(bucket):
    for world_size in (2, 3):  # in practice, two runs of torchrun
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (world_size, Path(scratch, "rendezvous").as_uri(), f"{bucket}/run")
            torch.multiprocessing.spawn(worker, arguments, nprocs=world_size)

    # One process can load it too. It equals ten steps that were never interrupted.
    model = build()
    train(model, torch.optim.Adam(model.parameters(), lr=0.01), range(1, 11))
    torch.testing.assert_close(cbt.load(f"{bucket}/run")["model"], dict(model.state_dict()))
    print("The resumed run matches an uninterrupted one.")


if __name__ == "__main__":
    moto_fixtures.loopback_environment()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with moto_fixtures.moto_server() as server:
        os.environ.update(server.environ)  # the ranks inherit it
        main(server.new_bucket())
