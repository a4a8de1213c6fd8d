from train.distributed import bandwidth


def test_tuning_keeps_the_best_of_each_kind_that_clearly_wins():
    default, eth, ib, two, four, eight = bandwidth.candidates({"ib0", "eth0"}, nccl_on_tcp=True)
    trials = [(default, 1.0), (eth, 1.05), (ib, 9.0), (two, 1.5), (four, 2.0), (eight, None)]
    assert bandwidth.best(trials) == ib | four
    assert bandwidth.best(trials[:2]) == {}
