"""A TFX pipeline that trains privately on one span of patients, and pushes what is blessed.

    python examples/tfx_pipeline.py span-1.csv work
    python examples/tfx_pipeline.py span-2.csv work

Give --kubeflow=IMAGE to write work/pipeline.json in place of running it.
"""

import argparse
from pathlib import Path

from tfx import v1 as tfx

from tfdpsc.tfx import PrivateTrainer


def pipeline(data: str, work: Path) -> tfx.dsl.Pipeline:
    trainer = PrivateTrainer(data, label="readmitted", epsilon=3, output_dir=work / "vault")
    destination = tfx.proto.PushDestination.Filesystem(base_directory=str(work / "serving"))
    pusher = tfx.components.Pusher(
        model=trainer.outputs["model"],
        model_blessing=trainer.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem=destination),
    )
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(work / "mlmd.db"))
    return tfx.dsl.Pipeline(
        pipeline_name="patients",
        pipeline_root=str(work / "root"),
        components=[trainer, pusher],
        metadata_connection_config=metadata,
    )


def main(data: str, work: str, kubeflow: str | None = None) -> None:
    folder = Path(work).absolute()
    # In a cluster, make this folder once, on a volume that the step mounts at the same path.
    (folder / "vault").mkdir(parents=True, exist_ok=True)
    runner = tfx.orchestration.LocalDagRunner()
    if kubeflow:
        config = tfx.orchestration.experimental.KubeflowV2DagRunnerConfig(default_image=kubeflow)
        runner = tfx.orchestration.experimental.KubeflowV2DagRunner(config, output_dir=str(folder))
    runner.run(pipeline(str(Path(data).absolute()), folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="A table from make_patients.py.")
    parser.add_argument("work", help="The folder for all that the pipeline writes.")
    parser.add_argument("--kubeflow", metavar="IMAGE", help="A container image with tfdpsc[tfx].")
    main(**vars(parser.parse_args()))
