import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.errors import Usage
from streamer.llm.budget import Budget
from streamer.settings.sections import BudgetSettings

DAY = 86_400


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 300), st.integers(0, 300)), min_size=10, max_size=60))
def test_a_call_starts_just_when_the_last_minute_is_within_both_limits(calls):
    budget, now, made = Budget(BudgetSettings(requests_per_minute=5, tokens_per_minute=700)), 0, []
    for gap, estimate, used in calls:
        now += gap
        while True:
            recent = [tokens for started, tokens in made if started > now - 60]
            delay, _ = budget.delay(now)
            assert (delay == 0) == (len(recent) < 5 and sum(recent) < 700)
            if not delay:
                break
            now += delay
        budget.settle(budget.start(now, estimate), Usage(used, 1))
        made.append((now, used + 1))


def test_calls_in_flight_count_towards_the_day_which_ends_at_midnight():
    budget = Budget(BudgetSettings(spend_per_day=3, prompt_price=2, completion_price=10))
    first, late = budget.start(DAY + 10, 1_000_000), budget.start(DAY + 10, 1_000_000)
    assert budget.delay(DAY + 11) == (DAY - 11, "spend_per_day")
    budget.settle(first, Usage(100_000, 10_000))
    assert (budget.spent(DAY + 12), budget.delay(DAY + 12)) == (pytest.approx(2.3), (0, None))
    budget.start(2 * DAY, 500_000)
    budget.settle(late, Usage())
    assert budget.spent(2 * DAY) == 1


@pytest.mark.parametrize(("cached_price", "total"), [(None, 2), (0.2, 0.65)])
def test_cached_tokens_cost_their_own_price_if_it_is_given(cached_price, total):
    budget = Budget(BudgetSettings(prompt_price=2, cached_prompt_price=cached_price))
    assert budget.price(Usage(1_000_000, 0, 750_000)) == pytest.approx(total)
