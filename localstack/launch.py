"""Starts LocalStack with its DynamoDB forwarded to whatever is on DYNAMODB_LOCAL_PORT.

LocalStack would otherwise download DynamoDB Local and run it on Java. It has no setting for
this, so check the patch whenever its version changes.
"""

from localstack.runtime.main import main
from localstack.services.dynamodb.server import DynamodbServer

if __name__ == "__main__":
    DynamodbServer.start_dynamodb = lambda _self: True
    DynamodbServer.stop_dynamodb = lambda _self: None
    main()
