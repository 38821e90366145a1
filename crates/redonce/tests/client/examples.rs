//! The short examples. Each asserts its own result, and that replies were lost.

#[path = "../../examples/limiter.rs"]
mod limiter;
#[path = "../../examples/lock.rs"]
mod lock;
#[path = "../../examples/worker.rs"]
mod worker;

#[test]
fn the_limiter_is_right_through_lost_replies() {
    limiter::main().unwrap();
}

#[test]
fn the_lock_is_right_through_lost_replies() {
    lock::main().unwrap();
}

#[test]
fn the_worker_is_right_through_lost_replies() {
    worker::main().unwrap();
}
