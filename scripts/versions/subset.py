"""The tests that run under every release: those that lean most on torch, Python and the frameworks for their cost."""


def _in(path: str, *tests: str) -> list[str]:
    """Those tests of a file, or all of it."""
    return [f"tests/{path}.py::test_{test}" for test in tests] or [f"tests/{path}.py"]


AREAS = {
    "Saving": [
        *_in("checkpoint/test_capture"),
        *_in("checkpoint/test_torch_compat"),
        *_in("checkpoint/test_values"),
        *_in("checkpoint/test_empty_buffers"),
        *_in("checkpoint/test_first_step"),
        *_in("checkpoint/test_subclasses"),
        *_in("checkpoint/test_wrappers"),
        *_in("checkpoint/test_resume"),
        *_in("checkpoint/test_resume_ddp"),
        *_in("checkpoint/test_streams"),
        *_in("checkpoint/test_preemption_processes"),
        *_in("checkpoint/test_failures", "a_script_that_never_closes"),
        *_in("checkpoint/levels/test_erasure"),
    ],
    "Resharding": [
        *_in("checkpoint/test_reshard_dtensors"),
        *_in("checkpoint/test_reshard_declared"),
        *_in("checkpoint/test_reshard_layouts", "whole_tensors_load_with_no_template"),
        *_in("reshard/test_dcp", "fsdp2_resumes_from_what_we_write"),
        *_in("reshard/test_loading", "training_carries_on_under_fsdp2"),
    ],
    "Loop mode": [
        *_in("elastic/test_loop_faults", "kills_at_every_moment_lose_no_step"),
        *_in("elastic/test_gathers", "calls_that_are_refused_and_change_nothing"),
        *_in("elastic/replicas/test_gathers", "a_collective_must_name_its_group"),
        *_in("elastic/test_loop_state", "all_tracked_state_is_rolled_back_and_given_to_newcomers"),
        *_in("elastic/test_ray_driver", "a_local_ray_keeps_to_itself_and_goes_with_its_driver"),
    ],
    "Sharded replicas": [
        *_in("elastic/replicas/test_training", "weights_and_losses_are_those_of_one_process"),
        *_in("elastic/replicas/test_faults", "a_healthy_replica_neither_rebuilds_nor_recompiles"),
        *_in("elastic/replicas/test_faults", "the_code_after_a_break_does_not_run_in_a_replica_that_has_broken"),
        *_in("elastic/replicas/test_misuse"),
    ],
    "Restart mode": [
        *_in("elastic/test_restart_faults", "survivors_keep_their_processes_through_kills"),
        *_in("elastic/test_restart_faults", "a_death_in_the_rendezvous_wedges_nobody"),
        *_in("checkpoint/torch_compat/test_meshes"),
        *_in("checkpoint/torch_compat/test_process_groups"),
    ],
    "Pipelines": [
        *_in("elastic/pipeline/test_training", "losses_gradients_and_weights_are_those_of_one_process"),
        *_in("elastic/pipeline/test_recovery", "a_live_replica_loses_no_step_under_any_policy"),
    ],
    "Streams": [
        *_in("data/test_streams", "global_batches_equal_one_process_through_changes_of_world_size_and_workers"),
        *_in("data/test_streams", "a_rank_that_reads_alone_is_told_what_to_do"),
    ],
    "Adapters": [
        *_in("integrations/test_streams", "lightning_goes_on_from_a_save_amid_or_at_the_end_of_an_epoch[3]"),
        *_in("integrations/test_streams", "the_trainer_reaches_the_plain_loops_weights[2-lives1]"),
        *_in("integrations/test_accelerate", "a_killed_run_ends_as_one_never_stopped"),
        *_in("integrations/test_transformers_trainer", "a_killed_run_ends_as_one_never_stopped"),
        *_in("integrations/test_trainer_bad_steps", "a_rollback_ends_as_a_loop_that_leaves_the_steps_out[iterable]"),
        *_in("integrations/test_lightning", "a_killed_fit_ends_with_the_same_weights"),
        *_in("integrations/test_dcp", "a_run_killed_in_a_save_ends_as_one_never_stopped"),
        *_in("integrations/test_ray_train", "restarted_workers_end_with_the_same_weights[2]"),
        *_in("integrations/test_releases"),
    ],
    "Simulated device": ["tests/simulated"],
}


def area_of(module: str) -> str | None:
    """Of a test, by the dotted name that pytest's report gives its file."""
    path = f"{module.replace('.', '/')}.py"
    areas = (area for area, tests in AREAS.items() for test in tests if path.startswith(test.partition("::")[0]))
    return next(areas, None)
