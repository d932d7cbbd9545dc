"""A Celery worker with default settings, which prints what its task is called with."""

import json
import os

from celery import Celery

app = Celery("tasks", broker=os.environ["AMQP_URL"])


@app.task(bind=True)
def Placed(self, order):
    os.write(1, f"handled {json.dumps({'id': self.request.id, 'order': order})}\n".encode())


if __name__ == "__main__":
    # One process is enough, and there are no other workers to talk to.
    app.worker_main(["worker", "--pool=solo", "--without-mingle", "--without-gossip", "--loglevel=info"])
