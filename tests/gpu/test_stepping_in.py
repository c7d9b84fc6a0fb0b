"""A step may stop between two groups of layers, and no bit changes."""

import dataclasses
import gc
import itertools
import math
from collections import defaultdict
from unittest import mock

import pytest
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from depthbatch import SamplingParams
from depthbatch.backends.cuda import rows as words
from depthbatch.core.requests import make_request
from depthbatch.core.workloads import Workload
from depthbatch.engine.runner.device.programs import Shape
from tests.gpu.support import DEVICE, ON_GPU, records
from tests.gpu.test_engine import SMALLEST, TINY, load
from tests.models.tiny import CASES, random_prompts, tiny_model
from tests.support import GOLDEN, edited_copy

OPTIONS = {"dtype": "bfloat16", "prefix_caching": False, "max_num_seqs": 2}
OPTIONS |= {"max_num_batched_tokens": 48 if ON_GPU else 12}
PARAMS = SamplingParams(max_tokens=12 if ON_GPU else 2, seed=1, ignore_eos=True, logprobs=0)
NARROW = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL = {
    "llama3-rope": NARROW,
    "ouro": {},
    "mixtral": NARROW | {"num_local_experts": 3},
    "qwen3_5": NARROW | SMALLEST["qwen3_5_moe"],
}
EXITS = {"ouro": {"exit_threshold": 0.6}, "huginn": {"exit_threshold": 0.8}}


def load_case(case, folder, changes, **options):
    if case in TINY:
        edited_copy(GOLDEN / case, folder, **{} if ON_GPU else TINY[case])
    else:
        tiny_model(case, **{} if ON_GPU else changes).save_pretrained(folder)
    return load(folder, random_weights=case in TINY, **OPTIONS | options)._loaded


class Driver:
    """An engine whose every step is worth stopping. No decision of its follows from a clock."""

    def __init__(self, loaded, may_stop=True):
        loaded.reset()
        self.engine, self._info, scheduler = loaded.engine, loaded.info, loaded.engine.scheduler
        self.answers, self.ends, self.stops = defaultdict(list), {}, []
        self._ids = itertools.count()
        self.engine.set_workloads({"interactive": Workload(), "background": Workload(priority=10)})
        scheduler.costs.observe = lambda work, seconds: None
        scheduler._is_worth_stopping = lambda batch: may_stop
        reconcile = scheduler.reconcile

        def note_stop(report):
            self.stops += [report.stopped_at] * bool(report.stopped_at)
            reconcile(report)

        scheduler.reconcile = note_stop

    def submit(self, prompt, **changes):
        params = dataclasses.replace(PARAMS, **changes)
        self.engine.submit(make_request(next(self._ids), prompt, params, self._info))

    def step(self):
        output = self.engine.step()
        made = output.samples.tokens, output.samples.logprobs, output.depths
        for request_id, *token in zip(output.request_ids.tolist(), *made, strict=True):
            self.answers[request_id].append(token)
        self.ends |= {end.id: end for end in output.finished}

    def run(self, until=lambda: False):
        while self.engine.busy and not until():
            self.step()


@pytest.mark.parametrize("case", [*CASES, *EXITS] if ON_GPU else SMALL)
def test_stopping_changes_no_bit_and_repeats_no_row(case, tmp_path):
    """The second prompt joins the first, so that rows at several groups share a step."""
    loaded = load_case(case, tmp_path, SMALL.get(case))

    def generate(may_stop):
        loaded.stages.programs.cache.data.fill_(math.nan)
        before, driver = loaded.stages.meters["core"].rows, Driver(loaded, may_stop)
        driver.engine.is_outranked = itertools.cycle([True] * 4 + [False]).__next__
        for prompt in random_prompts(*(20, 100) if ON_GPU else (3, 4)):
            driver.submit(prompt, **EXITS.get(case, {}))
            driver.step()
        driver.run()
        return driver, loaded.stages.meters["core"].rows - before

    (stopped, stopped_rows), (whole, whole_rows) = generate(True), generate(False)
    assert stopped.answers == whole.answers
    assert [len(tokens) for tokens in whole.answers.values()] == [PARAMS.max_tokens] * 2
    assert len(stopped.stops) > 1 and not whole.stops
    if case not in EXITS:  # where a row after the last exit may run, and is thrown away
        assert stopped_rows == whole_rows


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory, interpreter):
    """With one seat. Also gives the answers to two prompts, each run alone and never stopped."""
    loaded = load_case("qwen3_5", tmp_path_factory.mktemp("m"), SMALL["qwen3_5"], max_num_seqs=1)
    prompts, alone = random_prompts(*(40, 20) if ON_GPU else (4, 1)), Driver(loaded, False)
    for prompt in prompts:
        alone.submit(prompt, max_tokens=1)
        alone.run()
    return loaded, prompts, alone.answers


def parked_prompt(loaded, prompt):
    driver = Driver(loaded)
    driver.submit(prompt, max_tokens=1, workload="background")
    driver.engine.is_outranked = lambda: not driver.stops
    driver.run(until=lambda: driver.stops)
    assert driver.stops == [1]
    return driver


def test_a_parked_prompt_is_cancelled_and_leaves_nothing_behind(hybrid):
    loaded, prompts, expected = hybrid
    driver = parked_prompt(loaded, prompts[0])
    driver.engine.abort(0)
    driver.submit(prompts[1], max_tokens=1)
    driver.run()
    assert (driver.ends[0].reason, driver.answers) == ("abort", {1: expected[1]})
    assert driver.engine.scheduler.cache.available == loaded.layout.slots


def test_a_parked_prompt_is_preempted_and_gives_the_same_bits(hybrid):
    loaded, prompts, expected = hybrid
    driver = parked_prompt(loaded, prompts[0])
    driver.submit(prompts[1], max_tokens=1)
    driver.run()
    assert (driver.ends[0].timings.preemptions, driver.answers) == (1, expected)


def launches(programs, shapes):
    """Each kernel that these programs would launch, with all that chooses its variant."""
    seen = []

    def plain(x):
        x = x.base if isinstance(x, TensorDescriptor) else x
        return (x.dtype, x.shape, x.stride()) if isinstance(x, Tensor) else x

    def note(kernel, *arguments, **keywords):
        if kernel is not words._resolve:
            seen.append((kernel, [*map(plain, arguments)], keywords))

    DEVICE.write(programs.rows, records(0, len(programs.rows)))
    with mock.patch.object(type(words._resolve), "run", note):
        for shape in shapes:
            programs.eager()[shape]()
    return seen


@pytest.mark.parametrize("case", ["gemma4-sharing", "inkling", "dory", "huginn"])
def test_the_groups_launch_the_kernels_of_the_whole_core(case, tmp_path):
    """On a card, another variant of a kernel may sum in another order. The interpreter's won't."""
    programs = load_case(case, tmp_path, {}).stages.programs
    whole = Shape("core", 4, False)
    groups = [whole._replace(group=group) for group in range(len(programs.groups))]
    assert 2 <= len(groups) <= 8
    assert launches(programs, groups) == launches(programs, [whole]) != []


def test_no_tensor_outlives_its_group(hybrid):
    """Graphs share their memory, and the collector is off while they are captured."""
    programs = hybrid[0].stages.programs
    groups = [Shape("core", 4, False, group) for group in range(len(programs.groups))]
    counts = []
    gc.disable()
    try:
        for _ in range(2):
            launches(programs, groups)
            counts.append(sum(type(each) is Tensor for each in gc.get_objects()))
    finally:
        gc.enable()
    assert counts[0] == counts[1]
