# For those with Docker; `localstack/run` needs none.
#
#   docker compose -f localstack/compose.yaml up --wait
#   export AWS_ENDPOINT_URL=http://127.0.0.1:4566 AWS_REGION=us-east-1
#   export AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test
name: steadfast

services:
  localstack:
    # Later images need an account and a token.
    image: localstack/localstack:4.14.0
    ports:
      - "127.0.0.1:4566:4566"
    environment:
      SERVICES: cloudformation,cloudwatch,dynamodb,events,iam,logs,s3,scheduler,sns,sqs,sts
      # Queue URLs that resolve without DNS.
      LOCALSTACK_HOST: "127.0.0.1:4566"
      SQS_ENDPOINT_STRATEGY: path
      SQS_DISABLE_CLOUDWATCH_METRICS: "1"
      DISABLE_EVENTS: "1"
      SKIP_SSL_CERT_DOWNLOAD: "1"
