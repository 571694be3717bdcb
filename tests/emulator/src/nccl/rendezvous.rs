//! How ranks find each other. Rank 0 listens at the address in the unique id, until all have called.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::post::{self, Address};
use super::{Answer, Team, failure};
use crate::error::ensure;

const MAGIC: [u8; 8] = *b"rstarncl";
const RETRY: Duration = Duration::from_millis(2);

/// `ncclUniqueId`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

impl UniqueId {
    /// The same in every process that has the same `NCCL_COMM_ID`, and fresh without one.
    pub fn from_environment() -> Answer<Self> {
        let address = match std::env::var("NCCL_COMM_ID") {
            Ok(text) => {
                let parts = text.rsplit_once(':');
                let valid = parts.is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
                ensure!(valid, failure!(InvalidArgument, "NCCL_COMM_ID must be host:port, not `{text}`"));
                BuildHasherDefault::<DefaultHasher>::new().hash_one(text)
            }
            Err(_) => post::unique_number(),
        };
        let mut bytes = [0; 128];
        bytes[..16].copy_from_slice([MAGIC, address.to_le_bytes()].as_flattened());
        Ok(Self(bytes))
    }

    fn address(&self) -> Answer<Address> {
        ensure!(self.0.starts_with(&MAGIC), failure!(InvalidArgument, "the id is not from ncclGetUniqueId"));
        Ok(u64::from_le_bytes(self.0.as_chunks().0[1]))
    }
}

/// A rank's address, and the physical index of its GPU.
type Member = [u64; 2];

pub struct Rendezvous {
    pub id: UniqueId,
    pub rank: usize,
    pub ranks: usize,
    pub gpu: usize,
    pub aborted: Arc<AtomicBool>,
}

impl Rendezvous {
    /// Returns when all ranks have come, or the communicator is aborted.
    pub fn meet(self) -> Answer<Team> {
        let (root, own) = (self.id.address()?, [post::own_address()?, self.gpu as u64]);
        let (team, members) = if self.rank == 0 { self.host(root, own)? } else { self.visit(root, own)? };
        for (rank, [_, gpu]) in members.iter().enumerate() {
            if let Some(first) = members[..rank].iter().position(|[_, other]| other == gpu) {
                return Err(failure!(
                    InvalidUsage,
                    "Duplicate GPU detected: ranks {first} and {rank} are on GPU {gpu}"
                ));
            }
        }
        Ok(Team::new(team, self.rank, members.iter().map(|[address, _]| *address).collect(), self.aborted))
    }

    fn host(&self, root: Address, own: Member) -> Answer<(u64, Vec<Member>)> {
        let listener = UnixListener::bind_addr(&post::socket(root)?)
            .map_err(|cause| failure!(SystemError, "rank 0 cannot bind the address: {cause}"))?;
        listener.set_nonblocking(true)?;
        let mut guests: Vec<(u64, Member, UnixStream)> = Vec::new();
        while guests.len() + 1 < self.ranks {
            let (mut stream, _) = self.retry(ErrorKind::WouldBlock, || listener.accept())?;
            let Ok([rank, ranks, address, gpu]) = post::read_words(&mut stream) else { continue };
            let agrees = ranks == self.ranks as u64;
            ensure!(agrees, failure!(InvalidUsage, "rank {rank} counts {ranks} ranks, and rank 0 {}", self.ranks));
            let new = guests.iter().all(|(other, ..)| *other != rank);
            ensure!(new, failure!(InvalidUsage, "rank {rank} of {ranks} has already checked in"));
            guests.push((rank, [address, gpu], stream));
        }
        drop(listener);

        guests.sort_by_key(|(rank, ..)| *rank);
        let members: Vec<_> = [own].into_iter().chain(guests.iter().map(|(_, member, _)| *member)).collect();
        let team = post::unique_number();
        let roster = [&[team], members.as_flattened()].concat();
        if guests.iter_mut().try_for_each(|(.., stream)| post::write_words(stream, &roster)).is_err() {
            return self.wait_for_abort();
        }
        Ok((team, members))
    }

    fn visit(&self, root: Address, [address, gpu]: Member) -> Answer<(u64, Vec<Member>)> {
        let root = post::socket(root)?;
        let mut stream = self.retry(ErrorKind::ConnectionRefused, || UnixStream::connect_addr(&root))?;
        let mut check_in = || {
            post::write_words(&mut stream, &[self.rank as u64, self.ranks as u64, address, gpu])?;
            let [team] = post::read_words(&mut stream)?;
            io::Result::Ok((team, (0..self.ranks).map(|_| post::read_words(&mut stream)).collect::<io::Result<_>>()?))
        };
        check_in().or_else(|_| self.wait_for_abort())
    }

    fn retry<T>(&self, on: ErrorKind, attempt: impl Fn() -> io::Result<T>) -> Answer<T> {
        loop {
            ensure!(!self.aborted.load(Ordering::Relaxed), failure!(InternalError, "the communicator was aborted"));
            match attempt() {
                Err(error) if error.kind() == on => std::thread::sleep(RETRY),
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Nothing tells a rank that another has died.
    fn wait_for_abort<T>(&self) -> Answer<T> {
        self.retry(ErrorKind::WouldBlock, || Err(ErrorKind::WouldBlock.into()))
    }
}
