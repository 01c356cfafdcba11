"""The page on kernels, and its example."""

from examples import custom_kernel
from ringattn.kernels import registry
from ringattn.testing import run_on_ranks
from scripts import kernel_table


def test_the_table_is_current():
    assert kernel_table.PAGE.read_text("utf-8") == kernel_table.current_page(), (
        "python -m scripts.kernel_table"
    )


def unregister(mesh):
    del registry._registered["dense"]


def test_the_example(capsys):
    custom_kernel.main()
    run_on_ranks(unregister, 2)
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
