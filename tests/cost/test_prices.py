import json
import random
from decimal import Decimal

import genai_prices
import pytest

from supervisor.cost import wording
from supervisor.cost.prices import PriceList
from supervisor.cost.totals import Costs, RunCosts
from supervisor.cost.usage import Usage, read_usage
from supervisor.gateway.budget import ModelBudget
from supervisor.gateway.events import GatewayCall
from supervisor.journal.entries import AttemptCost, ModelExchange, RunStart, SandboxStart, TokenUsage, encode_data, load
from supervisor.policy.schema import Policy

OWN = {"model": "own-*", "input": 2, "output": 10, "cache_read": 0.2, "cache_write": 2.5, "cache_write_1h": 4}
ANTHROPIC = {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30, "output_tokens": 5}
CHAT = {"prompt_tokens": 100, "completion_tokens": 5}
CACHE = {"cached_tokens": 60, "cache_write_tokens": 30}
USAGES = [
    (ANTHROPIC, Usage(10, 60, 30, 0, 5)),
    (ANTHROPIC | {"cache_creation": {"ephemeral_1h_input_tokens": 20}}, Usage(10, 60, 10, 20, 5)),
    (ANTHROPIC | {"server_tool_use": {"web_search_requests": 2}, "iterations": []}, Usage(10, 60, 30, 0, 5, 2)),
    (CHAT | {"prompt_tokens_details": CACHE}, Usage(10, 60, 30, 0, 5)),
    (CHAT | {"completion_tokens_details": {"reasoning_tokens": 3}, "total_tokens": 105}, Usage(100, output=5)),
    (CHAT | {"completion_tokens_details": {"reasoning_tokens": 9}, "total_tokens": 114}, Usage(100, output=14)),
    (CHAT | {"prompt_cache_hit_tokens": 60}, Usage(40, 60, output=5)),
    (CHAT | {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}, Usage(10, 60, 30, 0, 5)),
    ({"input_tokens": 100, "input_tokens_details": CACHE, "output_tokens": 5}, Usage(10, 60, 30, 0, 5)),
    ({"input_tokens": 100, "cached_input_tokens": 60, "output_tokens": 5}, Usage(40, 60, output=5)),
]


def price(usage, model, *own, url=None):
    steps = usage if isinstance(usage, list) else [usage]
    return Costs(PriceList(Policy.model_validate({"price": own}).price).charge(steps, [model], url, "gateway"))


def test_each_api_is_read_with_no_token_counted_twice():
    assert [read_usage({"usage": usage}) for usage, _ in USAGES] == [[expected] for _, expected in USAGES]
    gemini = {
        "promptTokenCount": 100,
        "cachedContentTokenCount": 60,
        "candidatesTokenCount": 3,
        "thoughtsTokenCount": 2,
    }
    assert read_usage({"usageMetadata": gemini}) == [Usage(40, 60, output=5)]
    assert read_usage({"usage": {"prompt_tokens": 0, "completion_tokens": 0}}) == []


@pytest.mark.parametrize("model", ["claude-sonnet-4-5-20250929", "gpt-5.5", "gemini-3-pro-preview", "deepseek-chat"])
def test_published_prices_give_the_tables_own_result_in_each_tier(model):
    for read in (60_000, 600_000):
        counts = {"cache_read_tokens": read, "cache_write_tokens": 9000, "cache_write_1h_tokens": 5000}
        theirs = genai_prices.calc_price(
            genai_prices.Usage(input_tokens=read + 10_000, output_tokens=800, **counts), model
        )
        assert price(Usage(1000, read, 4000, 5000, 800), model).known == theirs.total_price


def test_provider_and_service_tier_choose_the_price():
    standard = price(Usage(1000), "gpt-5.5").known
    assert price(Usage(1000), "openai/gpt-5.5").known == standard
    assert price(Usage(1000, service_tier="flex"), "gpt-5.5").known < standard
    assert price(Usage(1000), "llama-3.3-70b-versatile", url="https://api.groq.com/openai/v1").is_complete
    assert not price(Usage(1000), "llama-3.3-70b-versatile", url="http://127.0.0.1:8000/v1").is_complete


def test_own_prices_win_and_have_tiers():
    million = 10**6
    assert price(Usage(*[million] * 5), "OWN-1", OWN).known == Decimal("18.7")
    assert price(Usage(*[million] * 5), "gpt-5.5", {"model": "gpt-5.5", "input": 1, "output": "$2"}).known == 6
    tiers = [OWN | {"above": million, "input": 4}, OWN]
    assert [price(Usage(size * million), "own-1", *tiers).known for size in (1, 2)] == [2, 8]
    assert price(Usage(million), "own-1", OWN, {"model": "own-1", "input": 7, "output": 0}).known == 7
    steps = [{"input_tokens": million, "model": "own-big", "type": "advisor_message"}, {"input_tokens": million}]
    advised = read_usage({"usage": {"input_tokens": million, "iterations": steps}})
    assert price(advised, "own-1", OWN, OWN | {"model": "own-big", "input": 9}).known == 11


def test_what_is_not_known_is_never_zero():
    unpriced, uncounted, free = price(Usage(5), "made-up"), price([], "own-1", OWN), OWN | {"input": 0}
    assert [wording.headline(costs) for costs in (unpriced, uncounted)] == ["cost unknown"] * 2
    assert (unpriced.as_json()["usd"], unpriced.as_json()["parts"]["input"]) == (None, {"count": 5, "usd": None})
    assert wording.headline(price(Usage(5), "own-1", free)) == "$0.00"
    assert wording.headline(price(Usage(5), "own-1", OWN)) == "$0.000010"
    assert wording.headline(price(Usage(10**6, web_search=1), "own-1", OWN)) == "at least $2.00"
    old = RunCosts()
    old.add(ModelExchange("chat", "host", "/", 1, model="gpt-5.5", usage=TokenUsage(10, 5)))
    assert wording.headline(old.total()) == "cost unknown"


def test_agent_whose_calls_are_on_no_record_has_an_unknown_cost():
    run = RunCosts()
    run.add(RunStart(2, "run", [], "/", "host", {"sandbox": {"private": [{"transcripts": ["*.jsonl"]}]}}))
    assert run.total().as_json() is None
    run.add(SandboxStart("workspace", [], [], None, [], None, "trace", None))
    assert run.total().as_json()["usd"] is None
    run.add(AttemptCost(1, price(Usage(10**6), "own-1", OWN).rows, None))
    assert wording.headline(run.total()) == "$2.00"
    run.add(AttemptCost(2, [], None, unseen=True))
    assert wording.headline(run.total()) == "at least $2.00"


def test_any_usage_gives_a_cost_that_a_journal_can_hold():
    rng = random.Random(1)
    for _ in range(500):
        usage = dict(rng.choice(USAGES)[0])
        for key in rng.sample([*usage, "iterations", "speed", "total_tokens"], 2):
            usage[key] = rng.choice([None, -1, 2**39, 2**70, 1.5, "x", True, [usage.copy()], {}, [3]])
        costs = price(read_usage({"usage": usage}), rng.choice(["own-1", "gpt-5.5", "", "a/"]), OWN | {"input": 1e-9})
        entry = AttemptCost(1, costs.rows, None)
        assert load(json.loads(encode_data(entry)), AttemptCost) == entry and costs.known >= 0


def calls_allowed(reply, status=200, path="/v1/messages", **request):
    """Send the same call under a limit of $1. Return how many were let through, and why the run was ended."""
    reasons = []
    policy = Policy.model_validate({"limits": {"cost": 1}, "price": [OWN]})
    budget = ModelBudget(policy, lambda _, why: reasons.append(why))
    for sent in range(50):
        call = GatewayCall("host", path, json.dumps({"model": "own-1"} | request).encode(), None, 0, status=status)
        if budget.reserve_call(call):
            return sent, *reasons
        call.add_to_reply(reply.encode() if isinstance(reply, str) else json.dumps(reply).encode())
        budget.price_call(call)
        budget.add_call(call)
    return (None,)


def test_no_call_slips_past_the_limit():
    counted = {"usage": {"input_tokens": 200_000}}
    assert calls_allowed(counted) == (3, "it spent $1.20, and limits.cost is $1.00")
    assert calls_allowed({"error": {}}, status=529) == (None,)
    sent, why = calls_allowed(counted, model="made-up")
    assert sent == 0 and 'the price of "made-up"' in why
    assert calls_allowed(counted, path="/v1beta/models/made-up:generateContent")[0] == 0
    assert calls_allowed(counted, path="/v1/messages/batches", model=None) == (0,)
    sent, why = calls_allowed({"content": []}, max_tokens=50_000)
    assert sent == 2 and "estimate" in why
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 1, "output_tokens": 1}}}
    block = {"type": "content_block_start", "content_block": {"text": "word" * 50_000}}
    assert calls_allowed(f"data: {json.dumps(start)}\n\ndata: {json.dumps(block)}\n\n")[0] == 2
