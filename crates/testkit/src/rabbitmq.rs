//! A private RabbitMQ node, with a port mapper, cookie and data of its own.

use std::{
    path::PathBuf,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{
    Daemon, Scratch, eventually, free_port,
    install::{self, checked},
};

/// What the nodes of one cluster share.
struct Cluster {
    _port_mapper: Daemon,
    port_mapper_port: u16,
    scripts: PathBuf,
    path: String,
    home: Scratch,
}

/// A node with the user `app`, whose password is [`RabbitMq::PASSWORD`].
pub struct RabbitMq {
    daemon: Option<Daemon>,
    /// Its AMQP port on 127.0.0.1.
    pub port: u16,
    /// Its stream port.
    pub stream_port: u16,
    /// Its management API's port.
    pub management_port: u16,
    distribution_port: u16,
    name: String,
    scratch: Scratch,
    cluster: Arc<Cluster>,
}

impl RabbitMq {
    /// Distinctive, so that tests can look for leaks.
    pub const PASSWORD: &str = "mq-s3cret";

    /// The settings for a node that collects statistics, as RabbitMQ does by default.
    pub const WITH_STATISTICS: &str = "management_agent.disable_metrics_collector = false\n\
        collect_statistics_interval = 1000";

    /// Starts one node, with these lines added to its settings.
    pub async fn start(settings: &str) -> Result<Self> {
        Ok(Self::cluster(1, settings).await?.remove(0))
    }

    /// One node for the whole process. Each user takes a virtual host of its own.
    ///
    /// Unlike other nodes it collects statistics, which a relay needs to recognise its management
    /// API when AMQP goes through a proxy.
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: tokio::sync::OnceCell<RabbitMq> = tokio::sync::OnceCell::const_new();
        SHARED
            .get_or_try_init(|| Self::start(Self::WITH_STATISTICS))
            .await
    }

    /// Starts a cluster.
    pub async fn cluster(nodes: usize, settings: &str) -> Result<Vec<Self>> {
        let install::RabbitMqFolders { scripts, erlang } = install::rabbitmq()?;
        let home = Scratch::new()?;
        let port_mapper_port = free_port();
        let path = format!(
            "{}:{}",
            erlang.display(),
            std::env::var("PATH").unwrap_or_default()
        );
        let mut mapper = Command::new("epmd");
        mapper.env("PATH", &path).args([
            "-address",
            "127.0.0.1",
            "-port",
            &port_mapper_port.to_string(),
        ]);
        let _port_mapper =
            Daemon::start(&mut mapper, home.path().join("epmd.log"), Signal::SIGKILL)?;
        eventually("the port mapper", async || {
            Ok(std::net::TcpStream::connect(("127.0.0.1", port_mapper_port)).is_ok())
        })
        .await?;
        let cluster = Arc::new(Cluster {
            _port_mapper,
            port_mapper_port,
            scripts,
            path,
            home,
        });
        let mut started: Vec<Self> = Vec::new();
        for number in 0..nodes {
            let port = free_port();
            let stream_port = free_port();
            let management_port = free_port();
            let distribution_port = free_port();
            let name = format!("node{number}@localhost");
            let scratch = Scratch::new()?;
            let password = Self::PASSWORD;
            let peers = started
                .iter()
                .map(|node| &node.name)
                .chain([&name])
                .zip(1..);
            let peers: String = peers
                .map(|(peer, n)| format!("cluster_formation.classic_config.nodes.{n} = {peer}\n"))
                .collect();
            scratch.write("plugins", "[rabbitmq_management,rabbitmq_stream].")?;
            let configuration = format!(
                "listeners.tcp.1 = 127.0.0.1:{port}\n\
                 stream.listeners.tcp.1 = 127.0.0.1:{stream_port}\n\
                 stream.advertised_host = 127.0.0.1\n\
                 management.tcp.ip = 127.0.0.1\n\
                 management.tcp.port = {management_port}\n\
                 management_agent.disable_metrics_collector = true\n\
                 max_message_size = 16777216\n\
                 default_user = app\n\
                 default_pass = {password}\n\
                 log.console = true\n\
                 log.file = false\n\
                 {peers}{settings}\n"
            );
            scratch.write("rabbitmq.conf", configuration)?;
            let mut node = Self {
                daemon: None,
                port,
                stream_port,
                management_port,
                distribution_port,
                name,
                scratch,
                cluster: cluster.clone(),
            };
            node.resume().await?;
            started.push(node);
        }
        Ok(started)
    }

    fn command(&self, script: &str) -> Command {
        let cluster = &self.cluster;
        let folder = self.scratch.path();
        let mut command = Command::new(cluster.scripts.join(script));
        let loopback = "-kernel inet_dist_use_interface {127,0,0,1}";
        // Busy-waiting schedulers would take the CPU from everything else on a small machine.
        let server_options = format!("+sbwt none +sbwtdcpu none +sbwtdio none {loopback}");
        command
            .current_dir(folder)
            .env_clear()
            .env("PATH", &cluster.path)
            .env("HOME", cluster.home.path())
            .env("LANG", "C.UTF-8");
        command
            .env("ERL_EPMD_PORT", cluster.port_mapper_port.to_string())
            .env("ERL_EPMD_ADDRESS", "127.0.0.1");
        command
            .env("RABBITMQ_NODENAME", &self.name)
            .env("RABBITMQ_DIST_PORT", self.distribution_port.to_string());
        command
            .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", server_options)
            .env("RABBITMQ_CTL_ERL_ARGS", loopback);
        let files = [
            ("CONFIG_FILE", "rabbitmq.conf"),
            ("CONF_ENV_FILE", "none.conf"),
            ("ADVANCED_CONFIG_FILE", "none.config"),
            ("ENABLED_PLUGINS_FILE", "plugins"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", "logs"),
        ];
        command
            .envs(files.map(|(setting, file)| (format!("RABBITMQ_{setting}"), folder.join(file))));
        command
    }

    /// Starts the node, and waits until it takes connections.
    pub async fn resume(&mut self) -> Result<()> {
        let log = self.scratch.write("log", "")?;
        let daemon = self.daemon.insert(Daemon::start(
            &mut self.command("rabbitmq-server"),
            log,
            Signal::SIGKILL,
        )?);
        let ports = [self.port, self.stream_port, self.management_port];
        let settled =
            async || Ok(daemon.ended()?.is_some() || daemon.log().contains("startup complete"));
        eventually("RabbitMQ to start", settled)
            .await
            .with_context(|| daemon.log())?;
        ensure!(
            daemon.ended()?.is_none(),
            "RabbitMQ did not start: {}",
            daemon.log()
        );
        let listens = |port| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok();
        eventually("RabbitMQ to listen", async || {
            Ok(ports.into_iter().all(listens))
        })
        .await
    }

    /// Ends the node with SIGKILL.
    pub fn kill(&mut self) {
        self.daemon = None;
    }

    /// The script that the Erlang VM runs under.
    pub fn pid(&self) -> i32 {
        self.daemon
            .as_ref()
            .map_or(0, |daemon| daemon.pid().as_raw())
    }

    /// The node's log since it last started.
    pub fn log(&self) -> String {
        self.daemon.as_ref().map(Daemon::log).unwrap_or_default()
    }

    /// Runs `rabbitmqctl`.
    fn control(&self, arguments: &[&str]) -> Result<String> {
        checked(self.command("rabbitmqctl").arg("--silent").args(arguments))
    }

    /// Raises or clears the memory alarm.
    pub fn set_alarm(&self, raised: bool) -> Result<()> {
        self.control(&[
            "set_vm_memory_high_watermark",
            if raised { "0.000001" } else { "0.6" },
        ])?;
        Ok(())
    }

    /// The URL of its management API.
    pub fn management_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.management_port)
    }

    /// Adds a user with the `management` tag and [`Self::PASSWORD`], and returns its AMQP URL.
    /// The permissions are those to configure, to write and to read.
    pub fn add_user(&self, vhost: &str, permissions: [&str; 3]) -> Result<String> {
        let user = format!("user-of-{vhost}");
        let account = json!({"password": Self::PASSWORD, "tags": "management"});
        self.manage("PUT", &format!("users/{user}"), &account)?;
        let [configure, write, read] = permissions;
        let permissions = json!({"configure": configure, "write": write, "read": read});
        self.manage("PUT", &format!("permissions/{vhost}/{user}"), &permissions)?;
        Ok(Self::url_at(self.port, vhost).replacen("app", &user, 1))
    }

    /// Makes a queue refuse messages beyond this length, or lifts that limit.
    pub fn limit_queue(&self, vhost: &str, queue: &str, length: Option<usize>) -> Result<()> {
        let path = format!("policies/{vhost}/limit-{queue}");
        let policy = serde_json::json!({
            "pattern": format!("^{queue}$"),
            "apply-to": "queues",
            "definition": {"max-length": length, "overflow": "reject-publish"},
        });
        let method = if length.is_some() { "PUT" } else { "DELETE" };
        self.manage(method, &path, &policy)?;
        Ok(())
    }

    /// Calls the management API.
    pub fn manage(&self, method: &str, path: &str, body: &Value) -> Result<String> {
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!(
                "http://127.0.0.1:{}/api/{path}",
                self.management_port
            ))
            .header(
                "authorization",
                format!(
                    "Basic {}",
                    BASE64_STANDARD.encode(format!("app:{}", Self::PASSWORD))
                ),
            )
            .header("content-type", "application/json");
        let response = crate::relay::agent().run(request.body(body.to_string())?)?;
        let status = response.status();
        let text = response.into_body().read_to_string()?;
        ensure!(status.is_success(), "{method} {path}: {text}");
        Ok(text)
    }

    /// Makes an empty virtual host, and returns its name.
    pub fn new_vhost(&self) -> Result<String> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("vhost{}", NEXT.fetch_add(1, Ordering::Relaxed));
        self.manage("PUT", &format!("vhosts/{name}"), &json!({}))?;
        Ok(name)
    }

    /// The URL of a virtual host on a port, such as a node's or a proxy's.
    pub fn url_at(port: u16, vhost: &str) -> String {
        format!("amqp://app:{}@127.0.0.1:{port}/{vhost}", Self::PASSWORD)
    }

    /// The stream URL of a virtual host.
    pub fn stream_url(&self, vhost: &str) -> String {
        Self::url_at(self.stream_port, vhost).replace("amqp:", "rabbitmq-stream:")
    }
}
