from waypost.universal_format.optimizer_groups import GroupRecord


def test_a_group_keeps_its_stored_form():
    stored = {"index": 1, "type": "Adam", "params": ["#0"], "options": {"lr": 0.1}}
    for record in (stored, stored | {"shapes": {"#0": [2]}, "ambiguous": True}):
        assert list(GroupRecord.decode(record).encode().items()) == list(record.items())
    assert GroupRecord.decode(stored).encode(keep_empty_shapes=True) == stored | {"shapes": {}}
