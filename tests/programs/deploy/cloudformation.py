"""Reads the templates of infra/, and deploys them to LocalStack. Both commands print JSON.

cloudformation.py read TEMPLATE
cloudformation.py deploy TEMPLATE STACK [NAME=VALUE ...]
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import boto3
import yaml


def read(template: str) -> dict[str, Any]:
    """The template, with each short-form tag as its long form."""

    def long_form(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> dict[str, Any]:
        name = tag if tag == "Ref" else f"Fn::{tag}"
        if isinstance(node, yaml.SequenceNode):
            return {name: loader.construct_sequence(node, deep=True)}
        return {name: node.value}

    yaml.SafeLoader.add_multi_constructor("!", long_form)
    return yaml.safe_load(template)


def deploy(template: str, stack: str, *parameters: str) -> dict[str, Any]:
    """The stack's outputs, with each policy's statements and what a schedule sends."""
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    cloudformation = boto3.client("cloudformation", endpoint_url=endpoint)
    iam = boto3.client("iam", endpoint_url=endpoint)
    pairs = (parameter.split("=", 1) for parameter in parameters)
    cloudformation.create_stack(
        StackName=stack,
        TemplateBody=template,
        Parameters=[{"ParameterKey": name, "ParameterValue": value} for name, value in pairs],
        Capabilities=["CAPABILITY_IAM"],
    )
    waiter = cloudformation.get_waiter("stack_create_complete")
    waiter.wait(StackName=stack, WaiterConfig={"Delay": 1, "MaxAttempts": 110})
    outputs = {}
    for output in cloudformation.describe_stacks(StackName=stack)["Stacks"][0].get("Outputs", []):
        name, value = output["OutputKey"], output["OutputValue"]
        if name.endswith("PolicyArn"):
            policy = iam.get_policy_version(PolicyArn=value, VersionId="v1")["PolicyVersion"]
            name, value = name.removesuffix("Arn"), policy["Document"]["Statement"]
        outputs[name] = value
    scheduler = boto3.client("scheduler", endpoint_url=endpoint)
    for resource in cloudformation.describe_stack_resources(StackName=stack)["StackResources"]:
        if resource["ResourceType"] == "AWS::Scheduler::Schedule":
            schedule = scheduler.get_schedule(Name=resource["PhysicalResourceId"])
            outputs["ScheduleInput"] = schedule["Target"]["Input"]
    return outputs


if __name__ == "__main__":
    command, path, *arguments = sys.argv[1:]
    text = Path(path).read_text()
    print(json.dumps(read(text) if command == "read" else deploy(text, *arguments)))
