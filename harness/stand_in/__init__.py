"""Builds the stand-in PicoScope libraries, and controls them from another process."""

import ctypes
import importlib.util
import mmap
import re
import subprocess
import time
from ctypes import c_char, c_double, c_int64
from pathlib import Path

from harness.stand_in.models import DEFAULT_MODELS, MODELS

FAMILIES = {"ps5000a": 1, "ps3000a": 2, "psospa": 3}
DISCONNECTED = 0
SERIAL = "SI001/0001"
CONTROL_PATH_VARIABLE = "PICO_STAND_IN"
_SOURCE = Path(__file__).with_name("scope.c")
_COMPILE_FLAGS = ["-O3", "-fno-math-errno", "-Wall", "-Werror", "-shared", "-fPIC"]


class ControlBlock(ctypes.Structure):
    """Memory shared with the library, whose C declaration is generated from these fields."""

    _fields_ = (
        # The model. `connect_model` sets these from a `Model`.
        ("connected_family", c_int64),  # A value of FAMILIES, or DISCONNECTED.
        ("model_name", c_char * 16),
        ("channel_count", c_int64),
        ("resolution_mask", c_int64),  # Bit n is set if the model has a resolution of n bits.
        ("usb3_rate_hz", c_double),
        ("usb2_rate_hz", c_double),
        ("usb_current_ma", c_int64),
        ("digital_port_count", c_int64),
        ("has_limiter", c_int64),
        ("min_range_mv", c_int64),
        ("timebase_step_ns", c_int64),
        # Other hardware.
        ("memory_samples", c_int64),
        ("usb2", c_int64),  # The port or cable is USB 2.
        ("usb_powered", c_int64),  # The scope's own power supply is not connected.
        ("port_current_ma", c_int64),  # The current that the USB port can supply.
        ("host_rate_hz", c_double),  # If set, the computer drops samples beyond this total rate.
        ("interval_step_ns", c_double),  # A stream's interval is rounded up to a multiple.
        ("drift", c_double),  # The relative frequency error of the scope's clock.
        ("burst_s", c_double),  # Samples become available only at this interval.
        ("disable_overrun", c_int64),  # Prevents sample loss caused by load on the test machine.
        # Signals. Sample 0 and phase 0 are at `epoch_s`.
        ("epoch_s", c_double),
        ("supply_hz", c_double),
        ("reference_channel", c_int64),
        ("reference_mv", c_double),
        ("noise_mv", c_double),
        ("pulse_mv", c_double),
        ("pulse_spread", c_double),  # Pulses are up to this fraction below `pulse_mv`.
        ("pulses_per_half_cycle", c_int64),
        ("coupling", c_double * 12),  # The gain from L1, L2 and L3, for each channel in turn.
        ("supply_channel_mask", c_int64),  # Further channels that carry the reference voltage.
        ("counter_signal", c_int64),  # Sensor channels encode the sample index instead.
        # Injected faults. The library clears the one-shot faults.
        ("open_status", c_int64),
        ("fail_once", c_int64),
        ("drop_once", c_int64),
        ("drop_fraction", c_double),
        ("reject_stream", c_int64),
        ("stall", c_int64),
        ("wrap_callback", c_int64),  # A callback's samples may wrap around the buffer's end.
        ("unequal_counts", c_int64),  # A poll returns different counts per channel.
        ("crash", c_int64),
        ("hang", c_int64),
        ("hang_on_open", c_int64),
        # Values that the library reports.
        ("pid", c_int64),
        ("open_count", c_int64),
        ("close_count", c_int64),
        ("run_count", c_int64),
        ("misuse_count", c_int64),
        ("delivered_samples", c_int64),
        ("lost_samples", c_int64),
        ("cpu_s", c_double),  # CPU time spent generating a stream's samples.
        ("resolution_bits", c_int64),
        ("enabled_port_mask", c_int64),
        ("range_mv", c_double * 4),
        ("limiter_hz", c_double * 4),
    )

    @classmethod
    def create(cls, path, model_name):
        """Create the block of a fault-free scope. `CONTROL_PATH_VARIABLE` must name `path`."""
        control = cls(
            port_current_ma=3000,
            memory_samples=512 << 20,
            interval_step_ns=8,
            epoch_s=time.clock_gettime(time.CLOCK_MONOTONIC_RAW),
            supply_hz=50,
            reference_channel=1,
            reference_mv=2000,
            noise_mv=1.5,
            pulse_mv=80,
            pulses_per_half_cycle=1,
            coupling=(1, 0, 0) * 4,
        )
        control.connect_model(model_name)
        path.write_bytes(bytes(control))
        with path.open("r+b") as file:
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def connect_model(self, name, model=None):
        """Connect `model`, or the model or the family's default model that has this `name`."""
        name = DEFAULT_MODELS.get(name, name)
        fields = (model or MODELS[name])._asdict()
        family = FAMILIES[fields.pop("family")]
        self.model_name = name.encode()
        self.resolution_mask = sum(1 << bits for bits in fields.pop("resolutions"))
        for field, value in fields.items():
            setattr(self, field, value)
        self.connected_family = family


def build_libraries(directory, families=FAMILIES):
    """Compile the library of each of `families` into `directory`."""
    templates = {c_int64: "int64_t {};", c_double: "double {};", c_char * 16: "char {}[16];"}
    templates |= {c_double * length: f"double {{}}[{length}];" for length in (4, 12)}
    members = " ".join(templates[c_type].format(name) for name, c_type in ControlBlock._fields_)
    (directory / "control.h").write_text(f"typedef struct {{ {members} }} ControlBlock;\n")
    for family in families:
        stubs, library = directory / f"{family}_stubs.c", directory / f"lib{family}.so"
        stubs.write_text(_generate_stubs(family))
        defines = [f"-DFAMILY={FAMILIES[family]}", f"-DAPI(name)={family}##name"]
        command = ["cc", *_COMPILE_FLAGS, *defines, "-I", directory, _SOURCE, stubs, "-lm"]
        subprocess.run([*command, "-o", library], check=True)


def _generate_stubs(family):
    """Return weak C stubs that abort, because picosdk binds every function at import."""
    wrapper = importlib.util.find_spec(f"picosdk.{family}")
    source = Path(wrapper.origin).read_text() if wrapper else ""
    names = sorted(set(re.findall(rf'"({family}[A-Z]\w+)"', source)))
    return "#include <stdlib.h>\n" + "".join(
        f"__attribute__((weak)) void {name}(void) {{ abort(); }}\n" for name in names
    )
