"""`acl-tvm run`"""

from argparse import Namespace

import numpy as np

from acl_tvm.cli import job
from acl_tvm.cli.output import check_writable
from acl_tvm.harness.cases import arrays_of


def main(options: Namespace) -> int:
    job.set_up(options)
    check_writable(options.out)
    case = job.case_of(options.job, options)
    program = job.build(case, options)
    outputs = arrays_of(program(*case.inputs or ()))
    names = getattr(case.fn, "output_names", None) or [f"output_{number}" for number in range(len(outputs))]
    print(program.explain())
    if options.source:
        print(program.source())
    for name, spec, values in zip(names, program.outputs, outputs, strict=True):
        print(f"{name}: {spec}\n{np.array2string(values, precision=5, threshold=24, edgeitems=2)}")
    if options.out:
        with options.out.open("wb") as stream:
            if len(outputs) == 1 and options.out.suffix != ".npz":
                np.save(stream, outputs[0])
            else:
                np.savez(stream, **dict(zip(names, outputs, strict=True)))  # type: ignore[arg-type]
        print(f"wrote {options.out}")
    return 0
