//! Another project's program, which ends with the test that started it.

use std::process::{Child, Command};

pub(crate) const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

/// Runs a script of this folder against `port`.
pub(crate) fn client(program: &str, args: &[&str], port: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(FOLDER).args(args).arg(port);
    command
}

pub(crate) struct Program(pub(crate) Child);

impl Program {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| {
            panic!(
                "{:?} is not set up, so run scripts/test-clients: {error}",
                command.get_program()
            )
        }))
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
