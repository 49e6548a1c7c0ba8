"""The supervisor actor. docs/design.md says what each file is for.

Handlers yield effects and get their results as later messages, so no chain of calls leads from a
spawn to its announce. These are the hops, and `Handlers.on_mail` routes each message:

1. `SupervisorRef.spawn` posts `Spawn`, and `Intake.spawn` puts it in a backlog.
2. `Intake.admit_some` admits it, and commits `Accept`.
3. `Intake.accepted` answers the caller. A run with a slot goes to `Runs.start`; any other gets
   there once `Scheduler.fill` has claimed it from the queue.
4. `LiveRun.step` sends `Start`, which `child.worker.Worker` runs.
5. The child posts `Exited`. `Runs.exited` moves the run, and `LiveRun.step` commits `Finish`.
6. `Runs.finished` yields `Deliver`, and `Outbox.deliver` calls the host's sink.
"""
