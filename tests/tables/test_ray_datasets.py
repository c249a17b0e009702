import textwrap

import pytest

from support import run_python


@pytest.mark.slow
def test_a_ray_dataset_gives_the_model_of_its_table_and_stays_off_the_driver():
    program = """
        import numpy as np, ray.data
        import stampflow as sf
        from stampflow.tables.formats.ray_adapter import BlockChunk
        from support import fit, for_label, make_table

        table = for_label(make_table(600), "high")
        wanted, fetch = fit(table, "high"), BlockChunk.fetch
        with sf.Cluster(2, threads=1) as cluster:
            blocks = [table[:100], table[:0], table[100:450], table[450:]]
            dataset = ray.data.from_arrow(blocks).map_batches(lambda b: b, batch_format="pyarrow")

            def fail(chunk):
                raise AssertionError("the driver fetched a block")

            BlockChunk.fetch = fail
            model = sf.train(dataset, "high", wanted.settings, cluster=cluster, quiet=True)
            assert model.fingerprint == wanted.fingerprint
            BlockChunk.fetch = fetch
            assert np.array_equal(model.predict_proba(dataset), wanted.predict_proba(table))
        try:
            model.predict(dataset)
        except sf.DataError as error:
            print(error)
    """
    assert "while its Ray or Cluster is open" in run_python("-c", textwrap.dedent(program)).stdout
