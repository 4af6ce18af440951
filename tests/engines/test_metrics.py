import pytest

from sidecar.engines.metrics import EngineReport, read_metrics

VLLM = """# TYPE vllm:cache_config_info gauge
vllm:cache_config_info{block_size="16",gpu_memory_utilization="0.9",mamba_block_size="None",num_gpu_blocks="100"} 1.0
vllm:engine_sleep_state{engine="0",sleep_state="awake"} 0.0
vllm:engine_sleep_state{engine="0",sleep_state="weights_offloaded"} 1.0
vllm:request_success_total{finished_reason="stop",model_name="a \\"b\\"} 7"} 3.0
vllm:request_success_total{finished_reason="length",model_name="a"} 2.0
vllm:request_success_created{finished_reason="length",model_name="a"} 1.7e9
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (VLLM, EngineReport(utilization=0.9, kv_tokens=1600, asleep=True, requests=5)),
        ('vllm:engine_sleep_state{sleep_state="awake"} 1.0', EngineReport(asleep=False)),
        ('vllm:cache_config_info{gpu_memory_utilization="None",kv_cache_size_tokens="7"} 1', EngineReport(kv_tokens=7)),
        ('vllm:cache_config_info{block_size="544",mamba_block_size="544",num_gpu_blocks="874"} 1', EngineReport()),
        ('sglang:max_total_num_tokens{a="b"} 9\nsglang:num_requests_total 2', EngineReport(kv_tokens=9, requests=2)),
        ("<html>not found</html>", EngineReport()),
        (
            'vllm:cache_config_info{"\nvllm:request_success_total NaN\nvllm:request_success_total 1',
            EngineReport(requests=1),
        ),
    ],
)
def test_reading_metrics(text, expected):
    assert read_metrics(text) == expected
