from purestep.data.order import Draw


def test_each_epoch_is_another_permutation_and_any_position_is_reached_directly():
    order = [visit.example for visit in Draw(0, range(100)).visits(50)]
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert order[:50] != order[50:]
    assert [visit.example for visit in Draw(0, range(48, 53)).visits(50)] == order[48:53]
    assert len({visit.example for visit in Draw(0, range(10**12, 10**12 + 50)).visits(50)}) == 50
