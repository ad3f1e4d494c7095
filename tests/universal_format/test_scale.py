"""A small, untimed run of scripts/plan_at_scale.py."""

from scripts.plan_at_scale import Llama, Mesh, measure

MODEL = Llama(layers=6, width=768, ffn=1536, heads=12, kv_heads=4, vocabulary=1001)


def test_what_a_rank_writes_and_reads_does_not_grow_with_the_job(tmp_path):
    small = measure(str(tmp_path / "small"), MODEL, Mesh(2, 8, 2), Mesh(3, 4, 2))
    large = measure(str(tmp_path / "large"), MODEL, Mesh(2, 128, 2), Mesh(3, 64, 2))
    assert small.tensors == large.tensors == 4 * (9 * 6 + 3)
    assert large.indexes_read <= 32
    assert large.most_pieces <= small.most_pieces
    assert large.assignment_bytes < 1.2 * small.assignment_bytes
    # A checksum for each rank, and a row for each rank and way of cutting: nothing for each rank and tensor.
    assert large.manifest_bytes - small.manifest_bytes < 20 * 512
    assert large.tilings_bytes < 512 * 10 * 40
