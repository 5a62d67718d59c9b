"""The files under infra/, each read by its own tool or against its schema. Nothing here starts a container."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
INFRA = ROOT / "infra"
TOOLS = Path(sys.prefix) / "tools/bin"
SECRETS = {name: f"secret-of-{name}" for name in ("POSTGRES_PASSWORD", "S3_SECRET_KEY", "RAY_AUTH_TOKEN")}
PRIVATE = ["RAY_AUTH_MODE=token", "RAY_USAGE_STATS_ENABLED=0", "MLFLOW_DISABLE_TELEMETRY=true", "DVC_NO_ANALYTICS=1"]


def tool(name, *arguments, env=None):
    assert (TOOLS / name).exists(), f"Run .ci/tools to install {name}"
    return subprocess.run([TOOLS / name, *arguments], cwd=INFRA, env=env, capture_output=True, text=True)


def load(name):
    return yaml.safe_load((INFRA / name).read_text())


def compose(secrets):
    files = ["--env-file", os.devnull, "--file", "compose.yaml", "--file", "compose.gpu.yaml"]
    return tool("docker-compose", *files, "config", "--format", "json", env=secrets)


@pytest.fixture(scope="module")
def services():
    rendered = compose(SECRETS)
    assert (rendered.returncode, rendered.stderr) == (0, "")
    return json.loads(rendered.stdout)["services"]


@pytest.mark.parametrize("name", SECRETS)
def test_compose_has_no_default_password(name):
    for secrets in (SECRETS | {name: ""}, {key: value for key, value in SECRETS.items() if key != name}):
        refused = compose(secrets)
        assert refused.returncode and name in refused.stderr


def test_compose_publishes_on_loopback_only(services):
    ports = {(port.get("host_ip"), port["target"]) for each in services.values() for port in each.get("ports", [])}
    assert ports == {("127.0.0.1", 5000), ("127.0.0.1", 8265), ("127.0.0.1", 8333)}
    assert not any("network_mode" in service for service in services.values())


def test_compose_keeps_secrets_out_of_commands_and_addresses(services):
    for service in services.values():
        assert "secret-of" not in json.dumps(service | {"environment": None})
        assert all(value in SECRETS.values() for value in service["environment"].values() if "secret-of" in value)


def test_the_passwords_file_stays_out_of_git():
    assert subprocess.run(["git", "check-ignore", "--quiet", "infra/.env"], cwd=ROOT).returncode == 0


def test_seaweedfs_knows_its_flags_and_keeps_to_itself(services):
    flags = dict(argument.partition("=")[::2] for argument in services["s3"]["command"][1:])
    described = tool("weed", "server", "-h")
    assert set(flags) <= set(re.findall(r"^  (-\S+)", described.stdout + described.stderr, re.MULTILINE))
    assert services["s3"]["image"].partition(":")[2] in tool("weed", "version").stdout.split()
    assert (flags["-ip.bind"], flags["-master.telemetry"]) == ("127.0.0.1", "false")


def pod_templates(cluster):
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def test_kubernetes_objects_and_pods_fit_its_schema(tmp_path):
    def validate(*objects):
        (tmp_path / "objects.yaml").write_text(yaml.safe_dump_all(objects))
        return tool("kubernetes-validate", "--strict", tmp_path / "objects.yaml")

    common = list(yaml.safe_load_all((INFRA / "kuberay/common.yaml").read_text()))
    pods = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "ray"}, "template": template}
        for template in pod_templates(load("kuberay/cluster.yaml")["spec"])
    ]
    checked = validate(*common, *pods)
    assert checked.returncode == 0, checked.stdout
    assert checked.stdout.count("passed for") == len(common) + len(pods)  # an unknown kind is only a warning
    assert validate(pods[0] | {"template": {"spec": {"containers": [{"name": "ray", "imag": "x"}]}}}).returncode


def test_the_network_policy_covers_every_pod():
    *_, policy = yaml.safe_load_all((INFRA / "kuberay/common.yaml").read_text())
    for template in pod_templates(load("kuberay/cluster.yaml")["spec"]):
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()


def assert_gpus_scale_from_zero(config, jobs_are_told):
    validate_config(config)
    workers = dict(config["available_node_types"])
    head = workers.pop(config["head_node_type"])["resources"]
    assert head["CPU"] == head.get("GPU", 0) == 0
    assert workers
    for worker in workers.values():
        assert worker["min_workers"] == 0 < worker["max_workers"] <= config["max_workers"]
        assert worker["resources"]["GPU"] > 0
        assert jobs_are_told == "nodes={},gpus={GPU},cores={CPU}".format(worker["max_workers"], **worker["resources"])


def test_rays_autoscaler_reads_the_ray_cluster():
    cluster = load("kuberay/cluster.yaml")
    cluster["metadata"]["namespace"] = "default"  # these two are filled in by Kubernetes
    cluster["spec"]["workerGroupSpecs"][0]["numOfHosts"] = 1
    settings, *_ = yaml.safe_load_all((INFRA / "kuberay/common.yaml").read_text())
    assert_gpus_scale_from_zero(_derive_autoscaling_config_from_ray_cr(cluster), settings["data"]["ACTORLAB_AUTOSCALE"])
    assert cluster["spec"]["rayVersion"] == version("ray")
    assert cluster["spec"]["authOptions"] == {"mode": "token"}
    assert cluster["spec"]["enableInTreeAutoscaling"]


def test_the_ray_job_retries_on_the_same_kind_of_cluster():
    job = load("kuberay/job.yaml")["spec"]
    assert job["rayClusterSpec"] == load("kuberay/cluster.yaml")["spec"]
    assert job["backoffLimit"] > 0 and job["shutdownAfterJobFinishes"]


def test_the_vm_cluster_fits_rays_schema():
    config = prepare_config(load("aws.yaml"))
    (told,) = (option for option in config["docker"]["run_options"] if "ACTORLAB_AUTOSCALE" in option)
    assert_gpus_scale_from_zero(config, told.partition("=")[2])
    assert config["auth_mode"] == "token"
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []


@pytest.mark.parametrize("name", ["Dockerfile", "slurm.sbatch"])
def test_nodes_need_a_token_and_call_no_one(name):
    code = re.sub(r"#.*", "", (INFRA / name).read_text())
    assert set(PRIVATE) <= set(code.split())
    assert re.search(r"echo '\{\}' >(~/)?ray_bootstrap_config.yaml", code)


def test_the_image_has_the_projects_python():
    assert f"uv venv --python {(ROOT / '.python-version').read_text().strip()} " in (INFRA / "Dockerfile").read_text()


def test_the_image_is_built_with_every_file_that_the_package_needs():
    lines = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert lines[0] == "*"
    assert {"!README.md", "!pyproject.toml", "!requirements.lock", "!components"} <= set(lines)
    # A link's target might not be sent, and setuptools leaves out a broken link without a warning.
    assert [path for path in (ROOT / "components").rglob("*") if path.is_symlink()] == []


def test_scripts_pass_shellcheck():
    checked = tool("shellcheck", "slurm.sbatch", ROOT / ".ci/tools")
    assert checked.returncode == 0, checked.stdout


def test_the_slurm_script_asks_for_a_command(tmp_path):
    refused = subprocess.run(["bash", INFRA / "slurm.sbatch"], env={"HOME": tmp_path}, capture_output=True, text=True)
    assert refused.returncode == 2 and "Give the command" in refused.stderr
