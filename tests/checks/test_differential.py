"""A slice of the differential run, kept to one warm process."""

from support import differential


def test_every_impossibility_rule_has_a_trigger_that_only_it_refuses():
    assert set(differential.TRIGGERS) == differential.IMPOSSIBLE
    found = differential.cases(differential.TRIGGERS.values())
    assert [case.rules for case in found] == [{rule} for rule in differential.TRIGGERS]


def test_what_is_accepted_steps_and_what_is_impossible_fails():
    lines = differential.command_lines(len(differential.TRIGGERS) + 70)[len(differential.TRIGGERS) :]
    found = [case for case in differential.cases(lines) if case.process == (10,)]
    accepted, refused = [case for case in found if not case.rules][:10], [case for case in found if case.rules][:14]
    assert (len(accepted), len(refused)) == (10, 14)
    differential.rehearse_cases(accepted + refused)
    assert differential.disagreements(accepted + refused) == []
