//! The Lambda functions that take jobs from a queue.

use aws_sdk_lambda::Client;
use aws_sdk_lambda::operation::get_function_configuration::GetFunctionConfigurationOutput;
use aws_sdk_lambda::types::{EventSourceMappingConfiguration, FunctionResponseType, RecursiveLoop};

use super::{Checks, Finding};
use crate::base::Result;
use crate::base::aws::{DEADLINE, call};
use crate::queue::QueueInfo;

const PARTIAL_BATCHES: &str = "STEADFAST_PARTIAL_BATCHES";

pub(super) async fn check(
    client: &Client,
    queue: &QueueInfo,
    table: &str,
    findings: &mut Vec<Finding>,
) {
    let mut checks = Checks::of(format!("mappings of queue {}", queue.name), findings);
    let pages = client.list_event_source_mappings().event_source_arn(&queue.arn).into_paginator();
    let listed = pages.items().send().try_collect();
    let mappings = match call("lambda:ListEventSourceMappings", DEADLINE * 2, listed).await {
        Ok(mappings) => mappings,
        Err(error) => return checks.cannot_read(&error),
    };
    if mappings.is_empty() {
        checks.fail("no function takes jobs from it", "add a mapping, as infra/lambda.yaml does");
    }
    for mapping in mappings {
        let arn = mapping.function_arn().unwrap_or_default();
        // Recursion is set for a whole function, never for an alias.
        let name = arn.split(':').nth(6).unwrap_or(arn);
        let mut checks = Checks::of(format!("function {name}"), findings);
        let request = client.get_function_configuration().function_name(arn);
        match call("lambda:GetFunctionConfiguration", DEADLINE, request.send()).await {
            Ok(function) => check_mapping(&mapping, &function, queue, table, &mut checks),
            Err(error) => checks.cannot_read(&error),
        }
        if let Err(error) = check_recursion(client, name, &mut checks).await {
            checks.cannot_read(&error);
        }
        checks.otherwise_ok("its mapping is enabled and its partial batch reports are honoured");
    }
}

fn check_mapping(
    mapping: &EventSourceMappingConfiguration,
    function: &GetFunctionConfigurationOutput,
    queue: &QueueInfo,
    table: &str,
    checks: &mut Checks<'_>,
) {
    let variable = |name| Some(function.environment()?.variables()?.get(name)?.trim());
    let uuid = mapping.uuid().unwrap_or_default();
    let update = format!("aws lambda update-event-source-mapping --uuid {uuid}");
    let honour = format!("{update} --function-response-types ReportBatchItemFailures");
    let promise = format!("set {PARTIAL_BATCHES}=true on the function");
    let is_honoured =
        mapping.function_response_types().contains(&FunctionResponseType::ReportBatchItemFailures);
    let fails =
        "each job that must wait fails its invocation, which is safe but slows Lambda's polling";
    match (variable(PARTIAL_BATCHES) == Some("true"), is_honoured) {
        (true, true) => {}
        (true, false) => checks.fail(
            &format!("{PARTIAL_BATCHES} is true but the mapping lacks ReportBatchItemFailures, so Lambda deletes jobs that should be retried"),
            &honour,
        ),
        (false, true) => checks.warn(fails, &promise),
        (false, false) => checks.warn(fails, &format!("{honour}, and only then {promise}")),
    }
    if matches!(mapping.state(), Some("Disabled" | "Disabling")) {
        checks.warn("its mapping is disabled", &format!("{update} --enabled"));
    }
    if mapping.filter_criteria().is_some_and(|criteria| !criteria.filters().is_empty()) {
        checks.warn(
            "its mapping has a filter, and Lambda deletes what does not match without a record",
            &format!("{update} --filter-criteria '{{}}'"),
        );
    }
    if let Some(other) = variable("STEADFAST_TABLE").filter(|other| *other != table) {
        checks.fail(
            &format!("its STEADFAST_TABLE is `{other}`, not `{table}`"),
            "give everything that reads the queue the same table",
        );
    }
    let window = mapping.maximum_batching_window_in_seconds().unwrap_or(0);
    let advised = i64::from(function.timeout().unwrap_or(3)) * 6 + i64::from(window);
    let visibility = queue.visibility.as_secs();
    if visibility < advised.unsigned_abs() {
        checks.warn(
            &format!("the queue's visibility timeout of {visibility}s is under six function timeouts and the batch window, so a throttled batch may be delivered twice"),
            &super::queue::set(queue, "VisibilityTimeout", advised),
        );
    }
}

async fn check_recursion(client: &Client, name: &str, checks: &mut Checks<'_>) -> Result<()> {
    let request = client.get_function_recursion_config().function_name(name);
    let config = call("lambda:GetFunctionRecursionConfig", DEADLINE, request.send()).await?;
    if config.recursive_loop != Some(RecursiveLoop::Allow) {
        checks.warn(
            "Lambda stops a chain of about 16 sends to its own queue, which long schedules and jobs that enqueue jobs can reach",
            &format!("aws lambda put-function-recursion-config --function-name {name} --recursive-loop Allow"),
        );
    }
    Ok(())
}
