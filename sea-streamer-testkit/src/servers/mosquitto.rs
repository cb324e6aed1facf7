use std::{
    ops::{Deref, DerefMut},
    process::Command,
};

use tempfile::TempDir;

use super::{Daemon, free_port, url_of};

/// An MQTT broker of one test's own.
#[derive(Debug)]
pub struct Mosquitto(Daemon);

impl Mosquitto {
    /// Starts `mosquitto`, or the program in `MOSQUITTO`, with further lines of configuration.
    pub fn start(settings: &str) -> Self {
        let (port, directory) = (free_port(), TempDir::new().expect("a directory"));
        // As root it would change to a user that cannot read the test's files. Other users stay as they are.
        let settings =
            format!("user root\nlistener {port} 127.0.0.1\nallow_anonymous true\n{settings}\n");
        std::fs::write(directory.path().join("mosquitto.conf"), settings).expect("a file");
        let mut command = Command::new(std::env::var("MOSQUITTO").unwrap_or("mosquitto".into()));
        let path = std::env::var("PATH").unwrap_or_default();
        command.env("PATH", path + ":/usr/sbin:/usr/local/sbin").args(["-c", "mosquitto.conf"]);
        let mut daemon = Daemon::spawn(command, port, directory);
        daemon.await_listening();
        Self(daemon)
    }

    /// Its URL, without credentials.
    pub fn url(&self) -> String {
        url_of("mqtt", [self.port()])
    }
}

impl Deref for Mosquitto {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.0
    }
}

impl DerefMut for Mosquitto {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.0
    }
}
