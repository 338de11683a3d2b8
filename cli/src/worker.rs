//! `worker`.

use std::net::{SocketAddr, SocketAddrV4, ToSocketAddrs};

use anyhow::{Context as _, Result, ensure};
use ggml_torch::Backend;

use crate::args::Threads;
use crate::devices::DeviceArg;
use crate::output;

const RISK: &str = "there is no authentication, so whoever can connect can run code as you";

/// Serve this machine's GPUs, or else its CPU, to the --rpc flag of another
#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50052")]
    #[arg(value_parser = address)]
    listen: SocketAddrV4,

    /// Allow an address other than loopback. Whoever can connect can run code as you
    #[arg(long)]
    allow_network: bool,

    /// Threads to compute with [default: one for each core]
    #[arg(short, long, allow_negative_numbers = true)]
    threads: Option<Threads>,

    #[command(flatten)]
    device: DeviceArg,
}

fn address(text: &str) -> Result<SocketAddrV4> {
    let version_4 = |address| match address {
        SocketAddr::V4(address) => Some(address),
        SocketAddr::V6(_) => None,
    };
    text.to_socket_addrs()?.find_map(version_4).context("ggml needs an IPv4 address")
}

pub fn run(args: Args) -> Result<()> {
    let address = args.listen;
    if !address.ip().is_loopback() {
        ensure!(args.allow_network, "{address} is not loopback, and {RISK}: add --allow-network");
        output::note(format_args!("warning: listening on {address}: {RISK}"));
    }
    let mut devices = args.device.open(Vec::new())?;
    if devices.is_empty() || args.device.names_the_cpu() {
        devices.push(Backend::cpu(args.threads.and_then(|threads| threads.0).unwrap_or(0))?);
    }
    let names: Vec<_> = devices.iter().map(Backend::name).collect();
    output::note(format_args!("serving {} at {address}", names.join(", ")));
    match Backend::serve(&devices, address)? {}
}
