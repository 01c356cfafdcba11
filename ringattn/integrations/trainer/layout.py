"""Which ranks share a sequence, a batch and the weights, from a `ParallelismConfig` or from `cp`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import ParallelismConfig
from accelerate.utils import gather_object, parse_flag_from_env, patch_environment

from ringattn.comm import Group

_FROM_LAUNCHER = "ACCELERATE_USE_PARALLELISM_CONFIG"


def requested_config(args: Any) -> ParallelismConfig | None:
    """The one in the training arguments, or else the one that `accelerate launch` has passed."""
    if args.parallelism_config is None and parse_flag_from_env(_FROM_LAUNCHER):
        return ParallelismConfig()
    return args.parallelism_config


@contextmanager
def without_context_parallelism(args: Any, tp_size: int) -> Iterator[None]:
    """An accelerator that is built inside takes the context-parallel ranks for data-parallel ones.

    For weights and gradients they are, and accelerate then leaves torch's own context parallelism off.
    """
    given, config = args.parallelism_config, requested_config(args)
    if config is None or config.cp_size == 1:
        yield
        return
    dp_size, spare = divmod(args.world_size, config.cp_size * tp_size)
    if spare or config.data_parallel_size not in (1, dp_size) or config.tp_size not in (1, tp_size):
        raise ValueError(
            f"The ParallelismConfig has {config.data_parallel_size} data-, {config.cp_size} context- and "
            f"{config.tp_size} tensor-parallel ranks, but there are {args.world_size}, and the model was "
            f"loaded with a tp_size of {tp_size}."
        )
    replicas = config.dp_replicate_size if tp_size == 1 else 1  # transformers shards such a model itself.
    folded = ParallelismConfig(
        dp_replicate_size=replicas,
        dp_shard_size=args.world_size // (replicas * tp_size),
        tp_size=tp_size,
        cp_size=1,
    )
    # With no config DDP, FSDP2 and DeepSpeed all span every rank, which is what is needed.
    args.parallelism_config = folded if replicas * tp_size > 1 else None
    try:
        with patch_environment(**{_FROM_LAUNCHER: "false"}):
            yield
    finally:
        args.parallelism_config = given


def group_of_each_rank(cp_group: Group, dp_group: Group, tp_size: int) -> list[int]:
    """The data-parallel rank of every process. All of them must call it."""
    places = gather_object([(dp_group.rank, cp_group.rank)])
    if cp_group.size * dp_group.size * tp_size != len(places):
        raise ValueError(
            f"mesh has {cp_group.size} ranks, dp_mesh {dp_group.size} and tensor parallelism {tp_size}, but "
            f"the Trainer has {len(places)} in all. Pass parallelize the ranks that load other batches as "
            "dp_mesh. Tensor-parallel ranks belong in neither, and come from the model's distributed_config."
        )
    # transformers puts the ranks of a tensor-parallel group next to each other.
    if any(place != places[rank - rank % tp_size] for rank, place in enumerate(places)):
        raise ValueError(
            "mesh or dp_mesh holds ranks of one tensor-parallel group. Build them with "
            "ringattn.init_mesh(device_type, cp_size, tp_size=tp_size)."
        )
    return [dp_rank for dp_rank, _ in places]
