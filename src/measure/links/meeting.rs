//! How the ranks of a job get rank 0's NCCL id: it hands the id out on the job's port.
//!
//! NCCL can meet at an address by itself, but only within one subnet, and it gives up after a minute.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use super::job::Job;
use crate::device::DeviceError;
use crate::measure::interrupt;
use crate::measure::patience::Patience;

const ID_BYTES: usize = 128;
const RETRY: Duration = Duration::from_millis(20);
/// For one connection. A rank whose connection fails simply calls again.
const CALL_DEADLINE: Duration = Duration::from_secs(2);
const RECEIPT: &[u8] = b"\n";

/// Tells a rank of this job from anything else that calls.
fn greeting(job: &Job, rank: u32) -> String {
    format!("rstar rank {rank} of {}\n", job.ranks)
}

/// Returns once every other rank has `id`.
pub fn hand_out(job: &Job, id: &[u8], limit: Duration) -> Result<(), DeviceError> {
    let listener =
        listen(&job.address).map_err(|cause| DeviceError::Fault(format!("rank 0 cannot listen there: {cause}")))?;
    let (mut absent, mut patience) = (BTreeSet::from_iter(1..job.ranks), Patience::new(limit));
    while !absent.is_empty() {
        if patience.left().is_zero() {
            let seconds = limit.as_secs();
            return Err(DeviceError::Fault(format!("not every rank arrived within {seconds} s; absent: {absent:?}")));
        }
        match listener.accept() {
            Ok((stream, _)) => _ = serve(job, &stream, id).map(|rank| absent.remove(&rank)),
            Err(_) => interrupt::sleep(RETRY)?,
        }
    }
    Ok(())
}

/// On every interface, since a host's own name may resolve to one that the others cannot reach.
fn listen(address: &str) -> io::Result<TcpListener> {
    let resolved: Vec<_> = address.to_socket_addrs()?.collect();
    let port = resolved.first().ok_or(io::ErrorKind::AddrNotAvailable)?.port();
    let listener = match address.parse::<SocketAddr>() {
        Ok(local) if local.ip().is_loopback() => TcpListener::bind(local),
        _ if resolved.iter().any(SocketAddr::is_ipv4) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)),
        _ => TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)),
    }?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// Returns the rank that now has the id.
fn serve(job: &Job, mut stream: &TcpStream, id: &[u8]) -> io::Result<u32> {
    stream.set_read_timeout(Some(CALL_DEADLINE))?;
    let mut line = String::new();
    BufReader::new(stream.take(64)).read_line(&mut line)?;
    let rank = (1..job.ranks).find(|&rank| greeting(job, rank) == line).ok_or(io::ErrorKind::InvalidData)?;
    stream.write_all(id)?;
    stream.read_exact(&mut [0; RECEIPT.len()]).map(|()| rank)
}

/// Calls rank 0 until it answers.
pub fn fetch(job: &Job, limit: Duration) -> Result<Vec<u8>, DeviceError> {
    let started = std::time::Instant::now();
    loop {
        match call(job) {
            Ok(id) => return Ok(id),
            Err(cause) if started.elapsed() > limit => {
                return Err(DeviceError::Fault(format!("rank 0 did not answer within {} s: {cause}", limit.as_secs())));
            }
            Err(_) => interrupt::sleep(RETRY)?,
        }
    }
}

fn call(job: &Job) -> io::Result<Vec<u8>> {
    let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in job.address.to_socket_addrs()? {
        connected = connected.or_else(|_: io::Error| TcpStream::connect_timeout(&address, CALL_DEADLINE));
    }
    let (mut stream, mut id) = (connected?, vec![0; ID_BYTES]);
    stream.set_read_timeout(Some(CALL_DEADLINE))?;
    stream.write_all(greeting(job, job.rank).as_bytes())?;
    stream.read_exact(&mut id)?;
    stream.write_all(RECEIPT).map(|()| id)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const LONG: Duration = Duration::from_secs(120);

    fn jobs_on_a_free_port() -> impl Fn(u32, u32) -> Job + Sync {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        move |rank, ranks| Job { rank, ranks, local_rank: 0, address: address.clone() }
    }

    #[test]
    fn early_and_late_ranks_get_the_id_and_a_rank_of_another_job_does_not() {
        let (job, id) = (jobs_on_a_free_port(), [7; ID_BYTES]);
        thread::scope(|threads| {
            let early = threads.spawn(|| fetch(&job(1, 3), LONG));
            let first = threads.spawn(|| hand_out(&job(0, 3), &id, LONG));
            assert_eq!(early.join().unwrap(), Ok(id.into()));
            assert!(fetch(&job(2, 4), Duration::ZERO).is_err());
            assert_eq!((fetch(&job(2, 3), LONG), first.join().unwrap()), (Ok(id.into()), Ok(())));
        });
    }

    #[test]
    fn a_port_that_is_taken_is_named() {
        let job = jobs_on_a_free_port()(0, 2);
        let _other = TcpListener::bind(&job.address).unwrap();
        assert!(hand_out(&job, &[], LONG).unwrap_err().to_string().contains("cannot listen"));
    }
}
