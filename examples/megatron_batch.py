"""What each rank of a Megatron job gets: two context-parallel ranks, on two pipeline stages.

    python examples/megatron_batch.py SHARDS

The shards need `--align 4` and a length that is a multiple of 8. In a job, the ranks and sizes
come from `megatron.core.parallel_state`.
"""

import sys

from megatron.core.packed_seq_params import PackedSeqParams

from mmprep import Collator, PackedDataset


def main(shards: str) -> None:
    for stage in range(2):
        # Only the first stage has the encoders, so the others read no media.
        dataset = PackedDataset(shards, seed=0, rank=0, world_size=1, media=stage == 0)
        for cp_rank in range(2):
            collate = Collator(
                dataset,
                trainer="megatron-core",
                split="zigzag",
                sp_size=2,
                sp_rank=cp_rank,
                tp_size=2,
            )
            batch = collate(dataset[0])
            params = PackedSeqParams(**batch.pop("packed_seq_params"))
            print(f"stage {stage}, rank {cp_rank}: {', '.join(batch)}\n  {params}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
