"""Passes PyTorch tensors and CuPy arrays between ranks, straight from GPU memory.

Run it with: rankwire run --mpi -n 2 python3 gpu_arrays.py
"""

import cupy
import torch
from mpi4py import MPI

LENGTH = 1 << 22


def main() -> None:
    """Send a tensor and an array round a ring, then add up a tensor from every rank."""
    world = MPI.COMM_WORLD
    rank, size = world.Get_rank(), world.Get_size()
    right, left = (rank + 1) % size, (rank - 1) % size
    gpu = world.Split_type(MPI.COMM_TYPE_SHARED).Get_rank() % torch.cuda.device_count()
    torch.cuda.set_device(gpu)
    cupy.cuda.Device(gpu).use()

    # No synchronisation is needed: a transfer waits for the work on the default stream.
    ramp = torch.arange(LENGTH, dtype=torch.float32, device="cuda")
    array = cupy.zeros(LENGTH, dtype=cupy.float32)
    world.Sendrecv(ramp + rank, dest=right, recvbuf=array, source=left)
    if not bool((array == cupy.arange(LENGTH, dtype=cupy.float32) + left).all()):
        raise SystemExit("the CuPy array differs from the PyTorch tensor that was sent")

    doubled, tensor = array * 2, torch.zeros_like(ramp)
    MPI.Request.Waitall([world.Irecv(tensor, source=right), world.Isend(doubled, dest=left)])
    if not torch.equal(tensor, (ramp + rank) * 2):
        raise SystemExit("the PyTorch tensor differs from the CuPy array that was sent")

    total = torch.ones_like(ramp)
    world.Allreduce(MPI.IN_PLACE, total)
    if not bool((total == size).all()):
        raise SystemExit("the sum over the ranks is wrong")

    if rank == 0:
        library, device = MPI.Get_library_version(), torch.cuda.get_device_name(gpu)
        print(f"{library}: {array.nbytes} bytes went PyTorch -> CuPy -> PyTorch on {device}")


if __name__ == "__main__":
    main()
