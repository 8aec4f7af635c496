//! Runs an app on AWS Lambda.
