"""The kind `sqs`: an Amazon SQS queue, standard or FIFO."""
