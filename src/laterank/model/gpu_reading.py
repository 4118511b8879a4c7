"""What an agent tells the judge of a GPU whose job RAS watches. It is part of the frame format."""

from typing import Literal

from pydantic import BaseModel

from laterank.model.ras_report import Count, Number

# spinning: a kernel runs all the time and leaves the memory alone, as NCCL's do while they wait for a peer.
GpuState = Literal["working", "spinning", "idle"]


class GpuReading(BaseModel):
    # Its process as the job's logs name it, or else by RAS's address.
    host: str
    pid: Number
    state: GpuState
    # For how long every sample has shown this state.
    held_us: Count
    # It has been seen working since the job began.
    has_worked: bool
