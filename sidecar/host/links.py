"""How the GPUs are connected, as a table. It calls NVML in this process."""

from sidecar.host.nvml import Nvml

# The names that `nvidia-smi topo -m` uses.
_PATHS = {0: "BOARD", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_P2P_READ, _P2P_NVLINK = 0, 2  # the binding's constant for the first is a tuple by mistake
_P2P_OK = 0
_LEGEND = (
    "PIX: one PCIe switch; PXB: several; PHB: host bridge; NODE: one NUMA node; SYS: across nodes; NV: NVLink.\n"
    "+: the driver offers P2P, which does not show that transfers work."
)


def _link(nvml: Nvml, one: object, other: object) -> str:
    if one is None or other is None:
        return "?"
    if nvml.optional("nvmlDeviceGetP2PStatus", one, other, _P2P_NVLINK) == _P2P_OK:
        return "NV+"
    path = _PATHS.get(nvml.optional("nvmlDeviceGetTopologyCommonAncestor", one, other), "?")
    return f"{path}+" if nvml.optional("nvmlDeviceGetP2PStatus", one, other, _P2P_READ) == _P2P_OK else path


def describe_links() -> str:
    """Empty with fewer than two GPUs, or without NVML."""
    try:
        nvml = Nvml()
        indexes = range(nvml.calls.nvmlDeviceGetCount())
    except Exception:
        return ""
    if len(indexes) < 2:
        return ""
    handles = [nvml.optional("nvmlDeviceGetHandleByIndex", index) for index in indexes]
    rows = [["", *(f"GPU{index}" for index in indexes)]]
    for row in indexes:
        links = ("X" if row == column else _link(nvml, handles[row], handles[column]) for column in indexes)
        rows.append([f"GPU{row}", *links])
    return "\n".join([*("".join(cell.ljust(7) for cell in cells).rstrip() for cells in rows), _LEGEND])
