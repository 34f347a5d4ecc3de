import os

from shardstep.cluster.launch.environment import adopt_environment, nccl_settings


def test_the_drivers_settings_win_but_for_those_that_describe_a_node(monkeypatch):
    driver = {"NCCL_DEBUG": "INFO", "RCCL_MSCCL_ENABLE": "0", "TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_IB_HCA": "mlx5_0"}
    monkeypatch.setattr(os, "environ", driver | {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_HOSTID": "head", "TOKEN": "x"})
    sent = nccl_settings()
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "WARN", "NCCL_SOCKET_IFNAME": "bond0", "NCCL_PROTO": "LL"})
    adopt_environment(sent)
    assert os.environ == driver | {"NCCL_SOCKET_IFNAME": "bond0", "NCCL_PROTO": "LL"}
